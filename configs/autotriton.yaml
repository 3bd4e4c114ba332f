# A recipe modelled on AutoTriton (not a reproduction), on Dr. Kernel 8B's model, data and GPUs.
extends: drkernel-8b
recipe: autotriton  # data/recipes/autotriton.yaml
