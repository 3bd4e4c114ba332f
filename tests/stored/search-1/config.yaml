# kernelgym run format 1
seed: 0
grader:
  device: auto
  gpu: h100
  backend: triton
  protocol: strict
  atol: null
  rtol: null
  skip_checks: []
  rules: []
  library_kernels: false
  baseline: eager
  tf32: false
  dtype: null
  backward: false
  training_mode: false
  same_weights: false
  shapes: {}
  hidden_workloads: 0
  other_shapes: 0
  timed_calls: 20
  timing_error: 0.005
  reference_seconds: 600.0
  reuse_gb: 2.0
  timeout: 60.0
  build_timeout: 600.0
  memory_gb: 16.0
  sandbox: true
  task_timeout: null
  task_memory_gb: null
  sandbox_tasks: false
  spare_runner: true
  transport: device
  cache: true
run:
  dir: out
  wandb_project: null
tasks:
  source: builtin
  eval_source: null
  holdout: 0
  curriculum: false
env:
  max_turns: 3
  prompt: default
  tools:
  - write
  - edit
  - run
  - check
  - profile
  - submit
  max_calls: 30
  max_tokens: 32768
  max_device_seconds: 300.0
  id: KernelGym-v0
  wrappers: []
pool:
  kind: ray
  workers: null
  gpus: null
  address: null
  url: null
  compilers: null
  gpu_model: null
  max_queue: 10000
  train_trials: null
  train_workloads: null
  regrade_share: 0.05
policy:
  model: teacher
  engine: transformers
  precision: fp32
  gradient_checkpointing: false
  lora:
    rank: null
    alpha: 32.0
    modules: all-linear
  temperature: 1.0
  max_reply_tokens: 8192
  max_context_tokens: 18432
  chat_template: null
  enable_thinking: null
  keep_thinking: true
  batch_size: 32
  vllm:
    url: null
    python: null
    gpus: null
    tensor_parallel: null
    sync: null
    args: []
    timeout: 1800.0
    retries: 3
    max_logprob_gap: null
  api:
    url: http://127.0.0.1:36935/v1/
    key_env: TEACHER_KEY
    concurrency: 16
    retries: 8
    timeout: 1800.0
    body: {}
sft:
  data: null
  demonstrations: 1000
  epochs: 4.0
  batch_size: 8
  gradient_accumulation: 1
  chats_per_step: null
  learning_rate: 2.0e-05
  schedule: cosine
  optimiser: adamw
  save_every: 500
collect:
  samples: 1
  tasks: null
reward:
  score: drkernel
  scale: 1.0
  speedup_cap: 3.0
  coverage: displaced
  coverage_weight: 1.0
algorithm:
  estimator: trloo
  gamma: 1.0
  group: turn
  std_floor: null
  speed_bonus:
    weight: 0.0
    pass_rate: 0.5
  drop_regressions: false
  signal: any_turn
  replace_rounds: 0
  clip_low: 0.8
  clip_high: 1.28
  dual_clip: 3.0
  normaliser_tokens: 1000
  kl: 0.0
  entropy: 0.0
  mrs:
    enabled: true
    level: trajectory
    low: 0.999
    high: 1.001
    veto: 0.0001
  tis:
    enabled: false
    cap: 2.0
  prs:
    enabled: true
    threshold: 0.3
    softness: 0.1
    exempt_speedup: null
train:
  steps: 300
  tasks_per_step: 16
  episodes_per_task: 16
  learning_rate: 1.0e-06
  weight_decay: 0.01
  max_grad_norm: 1.0
  gradient_accumulation: null
  micro_batch_tokens: null
  updates_per_step: 1
  overlap: false
  gpus: null
  processes: null
  parallel: ddp
  save_every: 50
  keep_checkpoints: null
  max_infra_share: 0.25
  max_empty_steps: 5
eval:
  every: null
  samples: 1
  top_p: 0.95
  turns: null
  history: all
  window: 4
  compile: true
  solutions: null
search:
  strategy: beam
  width: 1
  exploration: 0.3
  rounds: null
  attempts: 4
  tokens: null
  seconds: null
  repairs: 1
  memory: null
ablation:
  variants: {}
  grid: {}
  seeds: []
