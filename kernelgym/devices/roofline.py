"""The roofline model: how long the work in a trace takes at a GPU's peak rates."""

from collections import Counter

from kernelgym.devices.gpus import Gpu
from rewards.evidence import Op, OpKind, Trace

HOST_GB_S = 25
TF32_BITS = 19


def tensor_tflops(op: Op, gpu: Gpu) -> float:
    """The peak rate for an operator's `tensor_flops`. A GPU with no TF32 does those products in float32."""
    return gpu.fp32_tflops if op.matmul_bits == TF32_BITS and not gpu.has_tf32 else gpu.tf32_tflops


def work_ms(op: Op, gpu: Gpu) -> float:
    """The least time that the hardware needs for an operator, launch aside."""
    if op.kind is OpKind.HOST:
        return op.bytes / HOST_GB_S / 1e6
    memory = op.bytes / gpu.bandwidth_gb_s / 1e6
    return max(memory, op.flops / gpu.fp32_tflops / 1e9, op.tensor_flops / tensor_tflops(op, gpu) / 1e9)


def takes_time(op: Op) -> bool:
    return op.kind not in (OpKind.ALLOCATE, OpKind.UNTRACED)


def least_traffic(trace: Trace) -> int:
    """The bytes that even one perfectly fused kernel would move: inputs and weights in, and outputs out."""
    loaded: Counter[int] = Counter()
    stored: Counter[int] = Counter()
    for op in trace.ops:
        # No more of a buffer is touched than the operators that use it move in all.
        loaded.update({buffer: op.bytes for buffer in op.reads if buffer not in stored})
        stored.update(dict.fromkeys(op.writes, op.bytes))
    kept = [(buffer, stored[buffer]) for buffer in {*trace.outputs, *trace.inputs}]
    return sum(min(moved, trace.sizes[buffer]) for buffer, moved in (*loaded.items(), *kept))
