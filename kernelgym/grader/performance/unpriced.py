"""The charge for an operator whose work is unknown. A solution pays the most that it can be, a reference the least."""

from dataclasses import replace

from kernelgym.devices.estimate import total_ms
from kernelgym.devices.gpus import Gpu
from rewards.evidence import Op, Trace
from rewards.flow import computation, pair_off


def at_worst(op: Op, limit_ms: float, gpu: Gpu) -> Op:
    """Price an unpriced operator as if it combined every pair of its elements, up to `limit_ms` of arithmetic."""
    if op.priced:
        return op
    return replace(op, flops=max(op.flops, min((op.bytes // 4) ** 2, round(limit_ms * gpu.fp32_tflops * 1e9))))


def charged(trace: Trace, reference: Trace, gpu: Gpu) -> Trace:
    """Raise the price of a solution's unpriced operators, each up to the whole reference's time.

    One that the reference runs too keeps its price, since it takes the same time on both sides.
    """
    if not (unpriced := [op for op in trace.ops if not op.priced]):
        return trace
    new = set(pair_off(unpriced, reference.ops, computation)[0])
    whole = total_ms(reference.ops, gpu)
    return replace(trace, ops=tuple(at_worst(op, whole, gpu) if op in new else op for op in trace.ops))
