# A real pretrained model, served by vLLM, on the quickstart's tasks. It is sized for two CPU cores.
extends: quickstart
tasks:
  holdout: 4
env:
  max_turns: 2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: vllm
  max_reply_tokens: 256
  max_context_tokens: 1024
  vllm:
    args: [--enforce-eager]
sft:
  demonstrations: 96
  epochs: 1
  batch_size: 2
  learning_rate: 5.0e-4
  optimiser: adamw
algorithm:
  normaliser_tokens: 200
train:
  steps: 3
  tasks_per_step: 2
  episodes_per_task: 4
  learning_rate: 1.0e-5
  micro_batch_tokens: 1024
eval:
  samples: 2
