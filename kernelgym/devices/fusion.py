"""What `torch.compile` makes of a trace."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from kernelgym.devices.roofline import takes_time
from rewards.evidence import Op, OpKind, Trace

FUSED_REDUCTION = "fused_reduction"  # a category, beside those of PyTorch's own operators
_BY_LANE = ("", "elementwise", "broadcast", "copy", "batch_norm")


def fused(trace: Trace) -> Iterator[Op]:
    """Fuse a trace: everything between two matrix products becomes one launch, which adds a convolution's bias too."""
    ops = [op for op in trace.ops if takes_time(op)]
    done = 0
    for (is_matmul, backward), run in groupby(ops, key=lambda op: (op.matmul_bits > 0, op.backward)):
        group = list(run)
        done += len(group)
        if is_matmul:
            *others, last = group
            is_followed = done < len(ops) and not set(last.writes).isdisjoint(ops[done].reads)
            yield from (*others, replace(last, extra_bytes=0) if is_followed else last)
            continue
        loaded: set[int] = set()
        made: set[int] = set()
        for op in group:
            loaded |= set(op.reads) - made
            made |= set(op.writes)
        stored = made & {*trace.outputs, *(buffer for op in ops[done:] for buffer in op.reads)}
        yield Op(
            "fused",
            OpKind.TORCH,
            bytes=min(trace.size_of((*loaded, *stored)), sum(op.bytes for op in group)),
            flops=sum(op.flops for op in group),
            category="elementwise" if all(op.category in _BY_LANE for op in group) else FUSED_REDUCTION,
            backward=backward,
        )
