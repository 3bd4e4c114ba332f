"""Analysis of traces: where the outputs came from, what the kernels touched, and which operators two traces share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from rewards.evidence import Op, OpKind, Trace


@dataclass(frozen=True)
class Lineage:
    """The part of a trace that the outputs depend on, and whether that part reads the inputs."""

    ops: tuple[Op, ...]  # those whose results reach an output, in order
    uses_inputs: bool

    def of(self, kind: OpKind) -> tuple[Op, ...]:
        return tuple(op for op in self.ops if op.kind is kind)


def lineage(trace: Trace) -> Lineage:
    """Walk a trace backwards from its outputs, and collect every operator that they depend on."""
    needed, ops = set(trace.outputs), []
    for op in reversed(trace.ops):
        # A value that reached Python can come back as any scalar argument, or be the output itself.
        if op.kind is OpKind.HOST or needed.intersection(op.writes):
            ops.append(op)
            needed.difference_update(op.writes)
            needed.update(op.reads)
    return Lineage(tuple(reversed(ops)), not needed.isdisjoint(trace.inputs))


def weights_read(trace: Trace, ops: Iterable[Op]) -> int:
    """The bytes that `ops` read from weights, which are the buffers whose values do not depend on the inputs."""
    variable = set(trace.inputs)
    for op in trace.ops:
        if not variable.isdisjoint(op.reads):
            variable.update(op.writes)
    return trace.size_of(tuple({buffer for op in ops for buffer in op.reads} - variable))


def kernel_traffic(trace: Trace) -> int:
    """The bytes that the kernels behind the outputs take in and hand on. What they pass to each other is left out."""
    writer: dict[int, OpKind] = {}
    taken: set[int] = set()
    handed: set[int] = set()
    line = lineage(trace)
    for op in line.ops:
        if op.kind is OpKind.KERNEL:
            taken.update(b for b in op.reads if writer.get(b, OpKind.TORCH) is OpKind.TORCH)
        else:
            handed.update(b for b in op.reads if writer.get(b) is OpKind.KERNEL)
        writer.update(dict.fromkeys(op.writes, op.kind))
    handed.update(b for b in trace.outputs if writer.get(b) is OpKind.KERNEL)
    return min(trace.size_of((*taken, *handed)), sum(op.bytes for op in line.of(OpKind.KERNEL)))


def pair_off(ops: Iterable[Op], others: Iterable[Op], key: Callable[[Op], Hashable]) -> tuple[list[Op], list[Op]]:
    """Pair operators that have the same key, one from each side, and return what is left of each side."""
    waiting: defaultdict[Hashable, list[Op]] = defaultdict(list)
    for other in others:
        waiting[key(other)].append(other)
    left = []
    for op in ops:
        if twins := waiting[key(op)]:
            twins.pop()
        else:
            left.append(op)
    return left, [other for twins in waiting.values() for other in twins]


def computation(op: Op) -> tuple[str, int]:
    """A key for what an operator computes, the same for its in-place form and for any spelling of a product."""
    return ("", op.product_flops) if op.product_flops else (op.name.rstrip("_"), op.bytes)
