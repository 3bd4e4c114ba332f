# Modelled on KernelZero's CA-GRPO. It is not a reproduction: tasks come from the config, not from a proposer.
env:
  max_turns: 1
tasks:
  curriculum: true
reward:
  score: kernelzero
algorithm:
  estimator: grpo
  std_floor: 0.05
  speed_bonus: {weight: 0.1, pass_rate: 0.5}
  mrs: {enabled: false}
  prs: {enabled: false}
