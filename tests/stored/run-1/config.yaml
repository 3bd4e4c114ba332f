# kernelgym run format 1
seed: 0
grader:
  device: sim
  gpu: h100
  backend: triton
  protocol: strict
  atol: null
  rtol: null
  skip_checks: []
  baseline: eager
  tf32: false
  dtype: null
  other_shapes: 0
  timed_calls: 20
  timeout: 20.0
  build_timeout: 600.0
  memory_gb: 16.0
  sandbox: true
  transport: device
  cache: true
run:
  dir: runs/quickstart
  wandb_project: null
tasks:
  source: chains
  eval_source: null
  holdout: 24
env:
  max_turns: 3
  prompt: short
pool:
  kind: ray
  workers: null
  gpus: null
  address: null
policy:
  model: tiny
  engine: transformers
  precision: fp32
  gradient_checkpointing: false
  temperature: 1.0
  max_reply_tokens: 48
  max_context_tokens: 512
  batch_size: 128
  vllm:
    url: null
    python: null
    gpus: null
    args: []
    timeout: 1800.0
    max_logprob_gap: null
sft:
  data: demonstrations
  demonstrations: 9600
  epochs: 1.0
  batch_size: 8
  gradient_accumulation: 1
  learning_rate: 0.002
reward:
  speedup_cap: 3.0
  coverage: displaced
  coverage_weight: 1.0
algorithm:
  estimator: trloo
  gamma: 1.0
  clip_low: 0.8
  clip_high: 1.28
  dual_clip: 3.0
  normaliser_tokens: 25
  mrs:
    enabled: true
    level: trajectory
    low: 0.999
    high: 1.001
    veto: 0.0001
  prs:
    enabled: true
    threshold: 0.3
    softness: 0.1
    exempt_speedup: null
train:
  steps: 16
  tasks_per_step: 4
  episodes_per_task: 8
  learning_rate: 0.0002
  weight_decay: 0.01
  max_grad_norm: 1.0
  gradient_accumulation: 2
  save_every: 50
  max_infra_share: 0.25
eval:
  every: null
  samples: 4
  top_p: 0.95
