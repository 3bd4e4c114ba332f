"""`kernelgym optimize`: searching for a fast kernel for one task."""
