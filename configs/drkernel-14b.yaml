# Dr. Kernel 14B on one machine with eight H100s. This has never been run: start with --dry-run.
extends: drkernel-8b
policy:
  model: Qwen/Qwen3-14B-Base
  vllm:
    tensor_parallel: 2  # beside the trainer's state, one card would have little room left for the cache
