# A recipe modelled on Kevin (not a reproduction), on Dr. Kernel 8B's model, data and GPUs.
extends: drkernel-8b
recipe: kevin  # data/recipes/kevin.yaml
