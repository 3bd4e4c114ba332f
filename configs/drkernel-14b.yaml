# Dr. Kernel 14B on one machine with eight H100s. This has never been run: start with --dry-run.
# Its training state needs six GPUs, so grading on the other two bounds a step. cluster/drkernel-14b-ray has more.
extends: drkernel-8b
pool:
  gpus: [6, 7]
policy:
  model: Qwen/Qwen3-14B-Base
  vllm:
    gpus: [0, 1, 2, 3, 4, 5]
    tensor_parallel: 2  # beside the trainer's state, one card would have little room left for the cache
train:
  gpus: [0, 1, 2, 3, 4, 5]
