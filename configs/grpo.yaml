# Plain multi-turn GRPO, on Dr. Kernel 8B's model, data and GPUs.
extends: drkernel-8b
recipe: grpo  # data/recipes/grpo.yaml
