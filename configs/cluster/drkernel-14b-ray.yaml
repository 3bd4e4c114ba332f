# All eight GPUs of this machine train and serve, and other machines' GPUs grade, through a Ray cluster.
# Each machine needs the same KernelGym. Ray runs whatever it is sent, so keep it on a private network.
#   this machine:  ray start --head --port=6379 --num-gpus=0 --disable-usage-stats --include-dashboard=false
#   each grader:   ray start --address=HEAD:6379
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
