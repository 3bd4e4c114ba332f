# Dr. Kernel 8B (arXiv 2602.05885) on one machine with eight H100s: the cold start, RL and evaluation.
# Six GPUs train and serve by turns, and two grade. This has never been run: start with --dry-run.
recipe: drkernel  # data/recipes/drkernel.yaml
tasks:
  source: hf:hkust-nlp/drkernel-rl-data
  eval_source: hf:hkust-nlp/drkernel-validation-data
grader:
  device: cuda
pool:
  gpus: [6, 7]
policy:
  model: Qwen/Qwen3-8B-Base
  engine: vllm
  precision: bf16
  gradient_checkpointing: true
  max_reply_tokens: 8192
  max_context_tokens: 18432  # 10,240 for the prompt, and the reply
  vllm:
    gpus: [0, 1, 2, 3, 4, 5]
    tensor_parallel: 1
sft:
  data: hf:hkust-nlp/drkernel-coldstart-8k
  epochs: 4
  batch_size: 1
  chats_per_step: 256
  learning_rate: 1.0e-6
  schedule: constant
  save_every: 20
train:
  steps: 300
  tasks_per_step: 16
  episodes_per_task: 16
  learning_rate: 1.0e-6
  gpus: [0, 1, 2, 3, 4, 5]
  parallel: fsdp
  save_every: 5
  keep_checkpoints: 4
eval:
  every: 25
  samples: 8
  top_p: 0.95
