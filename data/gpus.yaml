# Nominal figures at the boost clock, without sparsity. `match` is a part of the name that the driver reports.
# NVIDIA's shared memory and threads are those of the compute capability, in the CUDA C++ Programming Guide.
# `source` is where the maker publishes the rest. The main ones were checked against quotations of it, not the original.
h100:
  source: NVIDIA H100 datasheet and Hopper architecture whitepaper, SXM5
  match: H100
  arch: 90
  multiprocessors: 132
  threads_per_multiprocessor: 2048
  clock_ghz: 1.98
  shared_memory_kb: 227
  l2_mb: 50
  memory_gb: 80
  bandwidth_gb_s: 3350
  fp32_tflops: 66.9
  tf32_tflops: 494.7
h200:
  source: NVIDIA H200 datasheet, SXM; the chip is the H100's
  match: H200
  arch: 90
  multiprocessors: 132
  threads_per_multiprocessor: 2048
  clock_ghz: 1.98
  shared_memory_kb: 227
  l2_mb: 50
  memory_gb: 141
  bandwidth_gb_s: 4800
  fp32_tflops: 66.9
  tf32_tflops: 494.7
b200:
  source: NVIDIA Blackwell datasheet, HGX B200; the multiprocessors and the L2 size are as the driver reports them
  match: B200
  arch: 100
  multiprocessors: 148
  threads_per_multiprocessor: 2048
  clock_ghz: 1.98  # derived from the FP32 rate, at 256 FLOPs a cycle for each multiprocessor
  shared_memory_kb: 227
  l2_mb: 126
  memory_gb: 180
  bandwidth_gb_s: 7700
  fp32_tflops: 75
  tf32_tflops: 1125  # derived: half of the 16-bit rate. The datasheet rounds it to 1,100
a100:
  source: NVIDIA A100 datasheet and Ampere architecture whitepaper, SXM4 with 80 GB
  match: A100
  arch: 80
  multiprocessors: 108
  threads_per_multiprocessor: 2048
  clock_ghz: 1.41
  shared_memory_kb: 163
  l2_mb: 40
  memory_gb: 80
  bandwidth_gb_s: 2039
  fp32_tflops: 19.5
  tf32_tflops: 156
l40s:
  source: NVIDIA L40S datasheet; the L2 size is the AD102's, in the Ada architecture whitepaper
  match: L40S
  arch: 89
  multiprocessors: 142
  threads_per_multiprocessor: 1536
  clock_ghz: 2.52
  shared_memory_kb: 99
  l2_mb: 96
  memory_gb: 48
  bandwidth_gb_s: 864
  fp32_tflops: 91.6
  tf32_tflops: 183
rtx4090:
  source: NVIDIA Ada architecture whitepaper, appendix A
  match: RTX 4090
  arch: 89
  multiprocessors: 128
  threads_per_multiprocessor: 1536
  clock_ghz: 2.52
  shared_memory_kb: 99
  l2_mb: 72
  memory_gb: 24
  bandwidth_gb_s: 1008
  fp32_tflops: 82.6
  tf32_tflops: 82.6
# For AMD, a multiprocessor is a compute unit, shared memory is its LDS, and `l2_mb` is the sum over the eight dies,
# without the 256 MB Infinity Cache. The threads are derived: 4 SIMDs, each with 8 wavefronts of 64.
mi300x:
  source: AMD Instinct MI300X data sheet, and the table of GPU specifications in ROCm's documentation
  match: MI300X
  arch: 94
  gfx: gfx942
  multiprocessors: 304
  threads_per_multiprocessor: 2048
  clock_ghz: 2.1
  shared_memory_kb: 64
  l2_mb: 32
  memory_gb: 192
  bandwidth_gb_s: 5300
  fp32_tflops: 163.4
  tf32_tflops: 653.7
mi350x:
  source: AMD Instinct MI350X data sheet, and the table of GPU specifications in ROCm's documentation
  match: MI350X
  arch: 95
  gfx: gfx950
  multiprocessors: 256
  threads_per_multiprocessor: 2048
  clock_ghz: 2.2
  shared_memory_kb: 160
  l2_mb: 32
  memory_gb: 288
  bandwidth_gb_s: 8000
  fp32_tflops: 144.2
  tf32_tflops: 1153.4  # derived: half of the 16-bit rate. The chip has no TF32
