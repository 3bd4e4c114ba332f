# A LoRA adapter on a small coder model. The trainer, vLLM and the grader take turns on one GPU of 24 GB or more.
# This has never been run: start with --dry-run.
tasks:
  source: builtin
  holdout: 8
  curriculum: true
grader:
  device: cuda
  reuse_gb: 0.5
pool:
  gpus: [0]
policy:
  model: Qwen/Qwen2.5-Coder-1.5B-Instruct
  engine: vllm
  precision: bf16
  gradient_checkpointing: true
  lora: {rank: 32}
  max_reply_tokens: 2048
  max_context_tokens: 8192
  vllm:
    gpus: [0]
algorithm:
  replace_rounds: 2
  # In bf16, replies this short rarely fall within MRS's band.
  mrs: {enabled: false}
  tis: {enabled: true}
train:
  steps: 100
  tasks_per_step: 8
  episodes_per_task: 8
  learning_rate: 1.0e-5
  gpus: [0]
  save_every: 5
  keep_checkpoints: 4
eval:
  every: 20
  samples: 4
