# Modelled on Kevin, from summaries of its paper. It is not a reproduction.
env:
  max_turns: 4
policy:
  keep_thinking: false
reward:
  score: kevin
  speedup_cap: null
algorithm:
  estimator: grpo
  gamma: 0.4
  group: task
  std_floor: 0.05
  mrs: {enabled: false}
  prs: {enabled: false}
