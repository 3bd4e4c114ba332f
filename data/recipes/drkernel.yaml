# Dr. Kernel (arXiv 2602.05885) as the paper gives it: TRLOO, the profiling-based reward, MRS and PRS.
env:
  max_turns: 3
reward:
  score: drkernel
  coverage: time_share  # `displaced` cannot be raised by a slow, useless kernel
algorithm:
  estimator: trloo
