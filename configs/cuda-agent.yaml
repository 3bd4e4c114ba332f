# A recipe modelled on CUDA Agent (not a reproduction), on Dr. Kernel 8B's model, data and GPUs.
extends: drkernel-8b
recipe: cuda-agent  # data/recipes/cuda-agent.yaml
