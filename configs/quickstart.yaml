# A tiny policy, built on the spot, learns to fuse elementwise chains. It needs no GPU, download or account.
# This shows the loop learning. Its speedups are estimates, and say nothing of speed on a GPU.
tasks:
  source: chains
  holdout: 24
env:
  max_turns: 3
  prompt: short
grader:
  device: sim
  timeout: 20
policy:
  model: tiny
  max_reply_tokens: 48
  max_context_tokens: 512
  batch_size: 128
sft:
  data: demonstrations
  demonstrations: 8000
  epochs: 1
  batch_size: 16
  learning_rate: 6.0e-3
  optimiser: muon
algorithm:
  normaliser_tokens: 25
train:
  steps: 12
  tasks_per_step: 4
  episodes_per_task: 8
  learning_rate: 2.0e-4
  micro_batch_tokens: 4096
  save_every: 4
eval:
  samples: 4
