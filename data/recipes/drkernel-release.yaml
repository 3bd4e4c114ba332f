# Dr. Kernel as its research release, KernelGYM, runs it, where that differs from the paper.
extends: drkernel.yaml
reward:
  scale: 0.5
algorithm:
  drop_regressions: true
  signal: last_turn
  replace_rounds: 4
