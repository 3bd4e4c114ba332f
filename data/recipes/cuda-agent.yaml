# Modelled on CUDA Agent's milestone reward, from summaries of its paper. It is not a reproduction: the kernels are
# Triton, the turns use no tools, and the baseline is the group's.
env:
  max_turns: 3
grader:
  baseline: both
reward:
  score: cuda_agent
algorithm:
  estimator: grpo
  mrs: {enabled: false}
  prs: {enabled: false}
