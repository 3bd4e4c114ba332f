# The main job in miniature, sized for two CPU cores: a real model, served by vLLM, on KernelBench's own tasks with the
# default prompt. It needs chats for sft.data. `python -m benchmarks.main_job` makes them from real kernels, and runs it.
tasks:
  # Level 1's activations, whose kernels are short enough for this model. The even-numbered ones are held out.
  source: hf:ScalingIntelligence/KernelBench:level=1:id=19,21,25,27,29,31
  eval_source: hf:ScalingIntelligence/KernelBench:level=1:id=20,22,26,28,30,32
env:
  max_turns: 2
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  engine: vllm
  max_reply_tokens: 512
  max_context_tokens: 2560
  vllm:
    args: [--enforce-eager]
sft:
  epochs: 8
  batch_size: 1
  learning_rate: 4.0e-4
  save_every: 16
algorithm:
  normaliser_tokens: 400
train:
  steps: 3
  tasks_per_step: 2
  episodes_per_task: 4
  learning_rate: 5.0e-6
  save_every: 1
eval:
  samples: 2
  compile: false
