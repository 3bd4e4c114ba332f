# Modelled on AutoTriton, from summaries of its paper. It is not a reproduction.
env:
  max_turns: 1
reward:
  score: autotriton
algorithm:
  estimator: grpo
  std_floor: 0.05
  mrs: {enabled: false}
  prs: {enabled: false}
