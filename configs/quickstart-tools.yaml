# The quickstart's tiny policy learns to use a tool. Each task hides one of its operators, which only a profile shows.
# Add env.id=KernelGym-v0 for the same run without tools. Its speedups are estimates.
extends: quickstart
tasks:
  source: opaque-chains
env:
  id: KernelAgent-v0
  max_turns: 1
  max_calls: 8
  tools: [write, profile, submit]
sft:
  demonstrations: 4800
train:
  steps: 20
  learning_rate: 6.0e-4
