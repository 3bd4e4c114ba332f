"""What all solutions to a task share. On `sim`, a task that is too large to interpret is shrunk."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kernelgym.config import GraderConfig
from kernelgym.devices.base import DTYPES, Device
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.feedback import describe_shapes
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.sizes import Sizes, Stretch
from kernelgym.runner.wire import Constants
from kernelgym.tasks import Task
from rewards.evidence import Op, Trace

SMALL = 2**18  # elements in a task's largest tensor
SMALLER = (2**15, 2**12, 2**9)  # for kernels that would keep the interpreter too long
LARGER = 2**21  # for solutions that take another path on small inputs
MAX_EXCESS = 2**26  # elements over that, where the model's own code fixes its sizes


@dataclass(frozen=True)
class PreparedTask:
    """A task at one size, with values."""

    bank: TrialSet
    constants: Constants = field(default_factory=dict)

    @property
    def banks(self) -> list[TrialSet]:
        return [self.bank]


@dataclass(frozen=True)
class Preparer:
    device: Device
    config: GraderConfig
    seed: int

    def prepare(self, task: Task, original: MetaTask | None = None) -> "PreparedTask | ShrunkTask":
        """`original` is the task that solutions were written for, if this is another size of it."""
        sketch = self.sketch(task) if self.device.interprets or original else None
        if sketch and self.device.interprets and sketch.excess(SMALL):
            shrunk = ShrunkTask(self, sketch, original or sketch)
            if shrunk.usual is not sketch or not shrunk.fits:
                shrunk.prove()
                return shrunk
        return self.with_values(task, changed_constants(original, sketch) if original and sketch else {})

    def sketch(self, task: Task) -> MetaTask | None:
        with suppress(TaskError):  # a run with values will tell whose fault it is
            return MetaTask(task, self.config, self.seed)
        return None

    def with_values(self, task: Task, constants: Constants) -> PreparedTask:
        config, protocol = self.config, protocol_for(self.config)
        randomise, dtype = protocol.randomises_weights, DTYPES[config.dtype]
        reference = Reference(task, self.device, self.seed, config.tf32, randomise, dtype)
        return PreparedTask(TrialSet(reference, protocol, config), constants)


class ShrunkTask:
    """A task that is compiled and estimated at its full size, and checked at smaller ones."""

    def __init__(self, preparer: Preparer, full: MetaTask, original: MetaTask) -> None:
        self.full, self._original, self._preparer = full, original, preparer
        self._sizes = Sizes(full, preparer.config, preparer.seed)
        self._prepared: dict[MetaTask, PreparedTask | None] = {}
        self.usual = self._sizes.shrunk(SMALL)
        self.fits = self.usual.excess(SMALL) <= (MAX_EXCESS // 8 if self.usual is full else MAX_EXCESS)

    def prove(self) -> None:
        """Raises `TaskError` if it cannot referee."""
        try:
            if self.fits:
                self._prepared[self.usual] = self._preparer.with_values(self.usual.task, self.constants(self.usual))
        except TaskError as error:
            raise type(error)(f"{error} (shrunk to inputs of {describe_shapes(self.usual.input_shapes)})") from error

    def smaller(self) -> Iterator[MetaTask]:
        return map(self._sizes.shrunk, SMALLER)

    def larger(self, checked: MetaTask) -> Iterator[MetaTask]:
        yield from (stretch.size for options in self.stretched(checked) for stretch in options if not stretch.untied)
        if (size := self._sizes.shrunk(LARGER)) is not self.full:
            yield size

    def stretched(self, checked: MetaTask) -> Iterator[Iterator[Stretch]]:
        return self._sizes.stretched(checked)

    @property
    def banks(self) -> list[TrialSet]:
        return [prepared.bank for prepared in self._prepared.values() if prepared]

    def at(self, size: MetaTask) -> PreparedTask | None:
        """None if the task is ruined at this size."""
        if size not in self._prepared:
            self._prepared[size] = None
            with suppress(TaskError):
                self._prepared[size] = self._preparer.with_values(size.task, self.constants(size))
        return self._prepared[size]

    def prepare_all(self) -> None:
        """The sizes that a solution may lead to."""
        for start in (self.usual, *self.smaller()) if self.fits else ():
            stretches = (stretch.size for options in self.stretched(start) for stretch in options)
            for size in (start, *self.larger(start), *stretches):
                self.at(size)

    def constants(self, size: MetaTask) -> Constants:
        return changed_constants(self._original, size)

    def reference_trace(self) -> Trace | None:
        if self.full.trace or not self.banks:
            return self.full.trace
        return self.scaled(self.banks[0].reference.trace, self.usual)

    def scaled(self, trace: Trace, size: MetaTask) -> Trace:
        """A trace at `size`, grown as the reference grows, for code that cannot run without values."""
        traffic = work = sum(map(math.prod, self.full.shapes)) / sum(map(math.prod, size.shapes))
        if self.full.trace and size.trace and _flops(size.trace):
            work = _flops(self.full.trace) / _flops(size.trace)
        ops = tuple(_scaled(op, traffic, work) for op in trace.ops)
        return replace(trace, ops=ops, sizes=tuple(round(nbytes * traffic) for nbytes in trace.sizes))


def changed_constants(before: MetaTask, after: MetaTask) -> Constants:
    old, new = before.reference.constants, after.reference.constants
    return {name: (old[name], value) for name, value in new.items() if name in old}


def _flops(trace: Trace) -> int:
    return sum(op.flops + op.tensor_flops for op in trace.ops)


def _scaled(op: Op, traffic: float, work: float) -> Op:
    work = work if op.launch or op.matmul_bits else traffic
    grown = replace(
        op,
        bytes=round(op.bytes * traffic),
        cache_bytes=round(op.cache_bytes * work),
        flops=round(op.flops * work),
        tensor_flops=round(op.tensor_flops * work),
        extra_bytes=round(op.extra_bytes * traffic),
        extra_flops=round(op.extra_flops * work),
    )
    if not (launch := op.launch):
        return grown
    programs = round(launch.programs * traffic) if launch.programs > 1 else launch.programs
    loads, steps, integer_ops = (round(count * work) for count in (launch.loads, launch.steps, launch.integer_ops))
    return replace(grown, launch=replace(launch, programs=programs, loads=loads, steps=steps, integer_ops=integer_ops))
