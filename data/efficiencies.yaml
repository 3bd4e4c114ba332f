# Written by `python -m benchmarks.calibrate`. kernelgym/devices/estimate.py says what each figure means.
operators:
  elementwise: {memory: 0.899, compute: 0.586}
  broadcast: {memory: 0.608, compute: 0.709}
  matmul: {memory: 0.996, compute: 0.807}
  conv: {memory: 0.42, compute: 0.861}
  conv3d: {memory: 0.388, compute: 0.253}
  transposed_conv: {memory: 0.248, compute: 0.835}
  transposed_conv3d: {memory: 0.127, compute: 0.408}
  upsampling_conv: {memory: 0.173, compute: 1.0}
  upsampling_conv3d: {memory: 0.158, compute: 1.0}
  depthwise_conv: {memory: 0.229, compute: 0.0948}
  attention: {memory: 0.6, compute: 0.6}
  pool: {memory: 1.0, compute: 0.342}
  batch_norm: {memory: 0.278, compute: 0.599}
  norm: {memory: 0.429, compute: 1.0}
  softmax: {memory: 1.0, compute: 0.678}
  logsumexp: {memory: 0.869, compute: 0.604}
  scan: {memory: 0.531, compute: 0.6}
  loss: {memory: 1.0, compute: 0.678}
  reduction: {memory: 0.829, compute: 0.61}
  copy: {memory: 0.79, compute: 0.601}
  instance_norm: {memory: 0.387, compute: 0.599}
  slow_softmax: {memory: 0.454, compute: 0.599}
  fused_reduction: {memory: 0.561, compute: 0.6}
kernels: {memory: 0.901, tensor: 0.737, float_cost: 1.13, other_cost: 0.586, line_cycles: 0.925,
  spill_cycles: 0.294, sector_cycles: 0.902, scatter_cycles: 19.7, load_cycles: 51.9,
  operand_cycles: 1040.0, instruction_cycles: 5.76, wave_cycles: 1820.0, program_cycles: 106.0}
host_ms: 0.0145
