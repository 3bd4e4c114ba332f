# Dr. Kernel 14B on a Ray cluster of four machines with eight H100s each. docs/clusters.md says how to start one.
# Two machines train and serve by turns, and the other two grade. This has never been run: start with --dry-run.
extends: drkernel-14b
pool:
  address: auto
  gpus: null
  workers: 16
policy:
  vllm:
    gpus: null
    tensor_parallel: 1
train:
  gpus: null
  nodes: 2
  processes: 16
