# Modelled on CUDA Agent's agent loop and milestone reward, from summaries of its paper. It is not a reproduction: the
# kernels are Triton, the budgets are smaller, and the baseline is the group's. One solution is graded, at the end.
env:
  id: KernelAgent-v0
  max_turns: 1
  max_calls: 20
  max_tokens: 16384
grader:
  baseline: both
reward:
  score: cuda_agent
algorithm:
  estimator: grpo
  mrs: {enabled: false}
  prs: {enabled: false}
