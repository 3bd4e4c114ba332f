# The run behind kernelgym doctor --train: two steps through Ray, vLLM and FSDP. It downloads nothing.
extends: quickstart
tasks:
  holdout: 0
env:
  max_turns: 2
grader:
  device: auto
policy:
  engine: vllm
  vllm:
    args: [--enforce-eager]
sft:
  demonstrations: 1000
  batch_size: 8
  learning_rate: 2.0e-3
  optimiser: adamw
algorithm:
  entropy: 0.01  # so that every step has a gradient
train:
  steps: 2
  tasks_per_step: 2
  processes: 2
  parallel: fsdp
