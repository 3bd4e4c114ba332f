# A recipe modelled on KernelZero (not a reproduction), on Dr. Kernel 8B's model, data and GPUs.
extends: drkernel-8b
recipe: kernelzero  # data/recipes/kernelzero.yaml
