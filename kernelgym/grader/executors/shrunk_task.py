"""Tasks that are too large for the interpreter. They are compiled and estimated at full size, and checked smaller."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from kernelgym.errors import LackingTypeError, TaskError
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.feedback import describe_shapes
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import PreparedTask, Preparer
from kernelgym.grader.problem_sizes import sizes_of
from kernelgym.grader.sizes import Sizes
from kernelgym.runner.commands import PackedCommand
from kernelgym.tasks import Task
from rewards.evidence import LAUNCH_COUNTS, Op, Trace

SMALL = 2**18  # elements in a task's largest tensor
SMALLER = (2**15, 2**12, 2**9)  # for kernels that would keep the interpreter too long
LARGER = 2**21  # for solutions that take another path on small inputs
LARGEST = (2**19, 2**20, 2**21, 2**22, 2**23)  # for loops that repeat only once a fixed grid has covered its share
MAX_EXCESS = 2**26  # elements over the limit, where the model's own code fixes its sizes


class ShrinkingPreparer(Preparer):
    """A preparer that shrinks any task with a tensor of more than `SMALL` elements."""

    def prepare(self, task: Task, original: MetaTask | None = None) -> PreparedTask:
        if (full := self.meta_task(task)) and full.excess(SMALL):
            usual = (sizes := sizes_of(full, self.config, self.seed)).shrunk(SMALL)
            fits = usual.excess(SMALL) <= (MAX_EXCESS // 8 if usual is full else MAX_EXCESS)
            if usual is not full or not fits:
                return self._shrunk(full, original, sizes, usual, fits)
        return super().prepare(task, original)

    def meta_task(self, task: Task) -> MetaTask | None:
        try:
            return MetaTask(task, self.config, self.seed)
        except LackingTypeError:  # a run with values would find the same, and at the full size
            raise
        except TaskError:
            return None

    def _shrunk(
        self, full: MetaTask, original: MetaTask | None, sizes: Sizes, usual: MetaTask, fits: bool
    ) -> "ShrunkTask":
        try:
            return ShrunkTask(self, full, original, sizes, usual, fits)
        except TaskError:  # values may show that the reference needs a const axis whole
            if not (whole := sizes.whole(SMALL)) or whole is usual or whole.excess(SMALL) > MAX_EXCESS:
                raise
        return ShrunkTask(self, full, original, sizes, whole, fits=True)

    def shrink_anyway(self, task: Task, original: MetaTask | None) -> "ShrunkTask | None":
        """Shrink a task that is small enough for most kernels. Return None if it is tiny already, or cannot shrink."""
        if (full := self.meta_task(task)) and (limit := next(filter(full.excess, SMALLER[:-1]), None)):
            with suppress(TaskError):
                if (sizes := sizes_of(full, self.config, self.seed)).shrunk(limit) is not full:
                    return ShrunkTask(self, full, original, sizes, sizes.shrunk(limit), True)
        return None


class ShrunkTask(PreparedTask):
    """A task that has values only at smaller sizes. Each size is prepared when a solution first needs it."""

    def __init__(
        self,
        preparer: Preparer,
        full: MetaTask,
        original: MetaTask | None,
        sizes: Sizes,
        usual: MetaTask,
        fits: bool,
    ) -> None:
        super().__init__(full.reference, [], "shrunk" if fits else None, bool(original))
        self.full, self.sizes, self.usual = full, sizes, usual
        self._original, self._preparer = original or full, preparer
        self._by_size: dict[MetaTask, TrialSet | None] = {}
        try:
            if fits:
                self._add(self.usual)
        except TaskError as error:
            raise type(error)(f"{error} (shrunk to inputs of {describe_shapes(self.usual.input_shapes)})") from error

    @property
    def reference_trace(self) -> Trace:
        return self.full.trace or self.scaled(self.trial_sets[0].reference.trace, self.usual)

    def smaller(self) -> Iterator[MetaTask]:
        return map(self.sizes.shrunk, SMALLER)

    def larger(self, checked: MetaTask) -> Iterator[MetaTask]:
        for limit in SMALL, SMALLER[0], SMALLER[-1]:
            if (whole := self.sizes.whole(limit)) and whole.excess(SMALL) <= MAX_EXCESS:
                yield whole
        for options in self.sizes.stretched(checked):
            yield from (stretch.size for stretch in options if not stretch.untied)
        if (size := self.sizes.shrunk(LARGER)) is not self.full:
            yield size

    def largest(self) -> Iterator[MetaTask]:
        return map(self.sizes.shrunk, LARGEST)

    def at(self, size: MetaTask) -> TrialSet | None:
        """The trials at a size, or None if the task cannot judge solutions there."""
        if size not in self._by_size:
            with suppress(TaskError):
                self._add(size)
        return self._by_size[size]

    def prepare_all(self) -> None:
        """Prepare every size at which a solution might be checked."""
        starts = (self.usual, *self.smaller()) if self.trial_sets else ()
        for start in dict.fromkeys(chain(starts, *map(self.sizes.shorter, starts))):
            longer = chain(self.sizes.stretched(start), self.sizes.reaching([start]))
            stretches = (stretch.size for options in longer for stretch in options)
            for size in (start, *self.larger(start), *stretches, *self.largest()):
                self.at(size)

    def dry_run(self, size: MetaTask) -> PackedCommand:
        return size.reference.dry_run(self._original.reference, shrunk=size is not self.full)

    def scaled(self, trace: Trace, size: MetaTask) -> Trace:
        """Scale a trace at `size` up to the full size, as the reference scales. This is for code that needs values."""
        traffic = work = sum(map(math.prod, self.full.shapes)) / sum(map(math.prod, size.shapes))
        if self.full.trace and size.trace and _flops(size.trace):
            work = _flops(self.full.trace) / _flops(size.trace)
        ops = tuple(_scaled(op, traffic, work) for op in trace.ops)
        sizes = tuple(round(nbytes * traffic) for nbytes in trace.sizes)
        return replace(trace, ops=ops, sizes=sizes, peak_bytes=round(trace.peak_bytes * traffic))

    def _add(self, size: MetaTask) -> None:
        self._by_size[size] = None  # if the next line raises
        self._by_size[size] = trial_set = self._preparer.shared_trial_set(size.task, self._original)
        self.trial_sets.append(trial_set)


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
    names = (*LAUNCH_COUNTS, "serial_atomics")
    counts: dict[str, Any] = {name: round(getattr(launch, name) * work) for name in names}
    return replace(grown, launch=replace(launch, programs=programs, **counts))
