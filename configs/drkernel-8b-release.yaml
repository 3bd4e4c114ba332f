# Dr. Kernel 8B with the research release's choices, where they differ from the paper's.
# Its weaker checks are one more override: grader.protocol=drkernel.
extends: drkernel-8b
recipe: drkernel-release  # data/recipes/drkernel-release.yaml
sft:
  chats_per_step: 64
  learning_rate: 2.0e-5
  schedule: cosine
