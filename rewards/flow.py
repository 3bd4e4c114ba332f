"""Data-flow analysis of a trace, which finds the operators that the outputs came from."""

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
