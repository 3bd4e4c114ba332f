# All eight GPUs of this machine train and serve, and other machines' GPUs grade, through a Ray cluster.
# Each machine needs the same KernelGym and the same token, as docs/clusters.md explains.
#   this machine:  kernelgym node --head --node-ip-address HEAD --num-gpus=0
#   each grader:   kernelgym node --address HEAD:6379
#   then, here:    kernelgym train cluster/drkernel-14b-ray
# With --num-gpus=0, Ray can never time a kernel on a GPU that trains.
extends: drkernel-14b
pool:
  address: auto
  gpus: null
policy:
  vllm:
    gpus: [0, 1, 2, 3, 4, 5, 6, 7]
train:
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
