"""Coverage: how much of the reference's work the solution's own kernels took over from PyTorch."""

import math
import re
from collections.abc import Iterable, Sequence

from kernelgym.devices.gpus import Gpu
from kernelgym.devices.roofline import work_ms
from kernelgym.grader.performance.unpriced import at_worst
from rewards.evidence import Op, OpKind, Trace
from rewards.flow import computation, kernel_traffic, lineage, pair_off, weights_read

SLACK = 2  # a kernel may skip the masked half of a product, or read its weights in half as many bits
_LAYOUT = re.compile(r"(clone|copy|_to_copy|cat|stack|repeat|constant_pad_nd)_?")
_SINGLE_STEP = re.compile(
    r"(add|r?sub|mul|div|neg|abs|relu|clamp(_min|_max)?|m(ax|in)imum|pow|r?sqrt|reciprocal|exp|log|sigmoid|tanh"
    r"|where|masked_fill|eq|ne|[gl][te]|sum|mean|(a|arg)?(max|min)|rand.*|normal|uniform|(bitwise|logical)_.*)_?"
)


def coverage(reference: Trace, solution: Sequence[Trace], gpu: Gpu) -> float:
    """The smaller of the displaced work and the kernels' own share, in the worst call."""
    displaced = min(displaced_work(reference, trace, gpu) for trace in solution)
    own = min(own_share(reference, trace, gpu) for trace in solution)
    return displaced if math.isclose(own, displaced) else min(own, displaced)


def displaced_work(reference: Trace, trace: Trace, gpu: Gpu) -> float:
    """1 - (the cost of what PyTorch still runs) / (the cost of the reference).

    Launches, allocations, fills and views cost nothing, so no amount of padding can raise this.
    """
    whole = _cost(_operators(reference), gpu)
    left = _cost((at_worst(op, whole, gpu) for op in _operators(trace)), gpu)
    return max(0.0, 1 - left / whole) if whole else 0.0


def own_share(reference: Trace, trace: Trace, gpu: Gpu) -> float:
    """The kernels' share of the work that is still done, at the reference's prices.

    An operator of the reference that the solution does not run went to a kernel, or into one of PyTorch's fused
    operators, or was folded into the weights. Only the first is the kernels' work, and the last is nobody's.
    """
    new, gone = pair_off(_operators(trace), _operators(reference), computation)
    kept = _cost(_operators(reference), gpu) - _cost(gone, gpu)
    new = [op for op in new if op.kind is OpKind.TORCH and not _LAYOUT.fullmatch(op.name)]
    kernels = lineage(trace).of(OpKind.KERNEL)
    weights = weights_read(trace, kernels)

    products = [op for op in gone if op.product_flops]
    flops = sum(op.product_flops for op in products)
    new_flops = sum(op.product_flops for op in new)
    by_torch = _ratio(new_flops, flops)
    by_kernels = min(1 - by_torch, _ratio(SLACK * weights, weights_read(reference, products)))
    if counted := all(op.launch for op in kernels):  # their arithmetic was counted
        by_kernels = min(by_kernels, _ratio(SLACK * sum(op.flops + 2 * op.tensor_flops for op in kernels), flops))
    multiplied = by_kernels * _cost(products, gpu)

    # The other operators are divided between the kernels and PyTorch's fused operators, by the cost of each.
    steps = [op for op in gone if not op.product_flops and (weights or op.category != "batch_norm")]
    others = _cost(steps, gpu)
    direct = max(kernel_traffic(trace) / gpu.bandwidth_gb_s / 1e6, multiplied)
    spelled_out = {op.name for op in gone if not op.product_flops}
    fused = _cost((op for op in new if _may_fuse(op) and op.name not in spelled_out), gpu)
    # Products beyond the reference's stand for work that it does element by element.
    fused += (1 - _ratio(flops, new_flops)) * _cost((op for op in new if op.product_flops and not _may_fuse(op)), gpu)
    absorbed = others * fused / (fused + direct) if fused else 0.0

    # Kernels did not take over more arithmetic than they do. PyTorch does the rest in other shapes, or nobody does.
    most = others * _ratio(SLACK * _operations(kernels), sum(op.flops for op in steps)) if counted else others

    own = max(direct, multiplied + min(others - absorbed, most))
    theirs = kept + max(_cost(new, gpu), by_torch * _cost(products, gpu) + absorbed)
    return _ratio(own, own + theirs)


def _operations(kernels: Iterable[Op]) -> int:
    """The most arithmetic that kernels can have done. Selections are not counted, so each byte moved stands for one."""
    return sum(
        op.flops + 2 * op.tensor_flops + max(op.bytes, op.cache_bytes) + (op.launch.integer_ops if op.launch else 0)
        for op in kernels
    )


def _may_fuse(op: Op) -> bool:
    """Whether an operator can do the work of several of the reference's elementwise operators or reductions."""
    if op.imported:
        return True
    if op.product_flops:
        return bool(re.search("attention|rnn", op.name))
    return op.category != "copy" and not _SINGLE_STEP.fullmatch(op.name)


def _operators(trace: Trace) -> list[Op]:
    return [op for op in trace.ops if op.kind in (OpKind.TORCH, OpKind.HOST)]


def _cost(ops: Iterable[Op], gpu: Gpu) -> float:
    return sum(work_ms(op, gpu) for op in ops)


def _ratio(part: float, whole: float) -> float:
    return min(part / whole, 1.0) if whole else 1.0
