# Plain multi-turn GRPO: correctness and speedup, with no profiling-based reward and no rejection sampling.
env:
  max_turns: 3
reward:
  score: drkernel
  coverage_weight: 0
algorithm:
  estimator: grpo
  mrs: {enabled: false}
  prs: {enabled: false}
