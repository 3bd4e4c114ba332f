"""What runs beside a kernel in a model. A package gets a copy of this folder, so it may import only PyTorch."""
