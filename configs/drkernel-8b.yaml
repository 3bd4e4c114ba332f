# Dr. Kernel 8B (arXiv 2602.05885) on one machine with eight H100s: the cold start, RL and evaluation.
# Four GPUs train and serve by turns, and four grade, which --dry-run estimates to be the quickest split.
# This has never been run: start with --dry-run.
recipe: drkernel  # data/recipes/drkernel.yaml
tasks:
  source: hf:hkust-nlp/drkernel-rl-data
  eval_source: hf:hkust-nlp/drkernel-validation-data
env:
  prompt: drkernel  # feedback in JSON, as in the cold-start data
grader:
  device: cuda
pool:
  gpus: [4, 5, 6, 7]
policy:
  model: Qwen/Qwen3-8B-Base
  chat_template: chatml  # Qwen3's own would put an empty think block before the cold start's replies
  engine: vllm
  precision: bf16
  gradient_checkpointing: true
  max_reply_tokens: 8192
  max_context_tokens: 18432  # 10,240 for the prompt, and the reply
  vllm:
    gpus: [0, 1, 2, 3]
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
  gpus: [0, 1, 2, 3]
  parallel: fsdp
  save_every: 5
  keep_checkpoints: 4
eval:
  every: 25
  samples: 8
  top_p: 0.95
