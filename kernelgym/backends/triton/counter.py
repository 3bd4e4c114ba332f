"""Chooses which programs and loop iterations the interpreter runs, and counts their work."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kernelgym.backends.base import InterpreterLimitError, UnsupportedError, Work
from kernelgym.backends.triton.coalescing import Footprint
from rewards.evidence import LAUNCH_COUNTS, Launch

Grid = tuple[int, int, int]
LANES_PER_STEP = 8192  # an instruction is one step, and another for each of this many lanes
START_EFFORT = 0.25  # the time to start an instruction, beside NumPy's for that many lanes
BATCH_LANES = 2**16  # of all the programs that run at once. Larger arrays leave the processor's cache
BATCH_STARTS = 3  # starting an instruction for a batch takes as long as this many do for one program
FEWEST_BETWEEN, MOST_BETWEEN, STEPS_BETWEEN = 3, 16, 1500  # sampled programs between the first and the last
FEWEST_IF_THOROUGH, MOST_IF_THOROUGH, STEPS_IF_THOROUGH = 12, 32, 20_000
MOST_ITERATIONS, STEPS_IN_LOOP = 8, 200  # sampled between a loop's first and last, if they may differ
MAX_REPETITIONS = 64  # of a `while` loop whose end cannot be foreseen
MAX_SAMPLED_STEPS = 50_000
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples are spread evenly, and line up with no tiling

KERNEL_MARK = "kernel__"  # a global of every interpreted function


def _kernel_line() -> int:
    """The source line that the innermost interpreted function is at."""
    frame: Any = sys._getframe()
    while frame and KERNEL_MARK not in frame.f_globals:
        frame = frame.f_back
    return int(frame.f_lineno) if frame else 0


class WorkCounter:
    """Counts the work of one launch, in which every program and every iteration runs.

    `threads` are those of a program, and `stages` has the depth to which the loads on each source line are pipelined.
    """

    runs_everything = True

    def __init__(
        self,
        grid: Grid,
        deadline: float = math.inf,
        backward: bool = False,
        threads: int = Launch.threads,
        stages: Mapping[int, int] | None = None,
    ) -> None:
        self.grid = grid
        self.threads, self.stages = threads, stages or {}
        self.overruns = self.ragged = False
        self.follows_values = False  # integers came from memory, so addresses may depend on the data
        self.runs_singly = False  # it has an operation that a batch of programs cannot do
        self.widest = 1  # the lanes of the largest block so far
        self._deadline = deadline
        self._weight = 1.0  # how many programs and iterations this one stands for
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._loaded: defaultdict[torch.UntypedStorage, float] = defaultdict(float)
        self._stored: defaultdict[torch.UntypedStorage, float] = defaultdict(float)
        self._atomics: defaultdict[tuple[int, int], float] = defaultdict(float)  # by address and program
        self._program, self._program_weights = 0, dict[int, float]()
        self._variations = 0
        self._loops: set[int] = set()
        self._trips = 1  # of the innermost loop that is running
        self._exposed = 0.0  # the largest share of a load's wait that was not hidden, since the last `tl.dot`
        self._waiting = range(math.prod(grid))[:: -1 if backward else 1]

    def programs(self) -> Iterator[Grid]:
        for number, weight in self._chosen(math.prod(self.grid)):
            if time.monotonic() > self._deadline:
                raise InterpreterLimitError
            self._program, self._weight, self._program_weights[number] = number, weight, weight
            self._trips, self._exposed = 1, 0.0
            yield self._indices(number)

    @property
    def left(self) -> int:
        """How many programs have not started. Past the deadline, none will."""
        return len(self._waiting) if time.monotonic() <= self._deadline else 0

    def upcoming(self, count: int) -> NDArray[np.int32]:
        """The indices of the next programs, a row for each."""
        numbers = self._waiting[:count]
        return np.stack(self._indices(np.arange(numbers.start, numbers.stop, numbers.step)), 1).astype(np.int32)

    def for_batch(self, programs: int) -> "WorkCounter":
        """A new counter, in which each instruction counts for that many programs."""
        counter = WorkCounter(self.grid, threads=self.threads, stages=self.stages)
        counter._weight = programs
        return counter

    def absorb(self, batch: "WorkCounter", programs: int) -> None:
        """Add the work of a batch, and pass over its programs."""
        for mine, theirs in zip(self._tables, batch._tables, strict=True):
            for key, total in theirs.items():
                mine[key] += total
        self._loops |= batch._loops
        self.ragged |= batch.ragged
        self.follows_values |= batch.follows_values
        self.widest, self._waiting = max(self.widest, batch.widest), self._waiting[programs:]

    @contextmanager
    def standing_for(self, programs: int) -> Iterator[None]:
        """A context in which a batch's work counts for only some of its programs."""
        before, self._weight = self._weight, programs
        try:
            yield
        finally:
            self._weight = before

    def may_vary(self) -> None:
        """Note a branch, a loop or a sparse mask, any of which may do more work the next time that it is reached."""
        self._variations += 1

    def took(self, way: object) -> None:
        """Note which way a branch went, or the indices of a loop."""

    def iterations(self, indices: range, line: int) -> Iterator[int]:
        self.may_vary()
        if len(indices) > 1:
            self._loops.add(line)
        outer, self._trips = self._trips, len(indices)
        yield from self._chosen_iterations(indices)
        self._trips = outer

    def repetitions(self, test: Callable[[], Any], gap: Callable[[], float | None], line: int) -> Iterator[None]:
        """Yield once for each pass of a `while` loop. `gap` is the distance between the two sides of its test."""
        self.may_vary()
        repeated = False
        while test():
            if repeated:
                self._loops.add(line)
            repeated = True
            yield

    def step(self, lanes: int, *, flops: int = 0, tensor_flops: int = 0, integer_ops: int = 0) -> None:
        counts, weight = self._counts, self._weight
        counts["steps"] += weight * (1 + lanes / LANES_PER_STEP)
        counts["starts"] += weight
        if flops:
            counts["flops"] += weight * flops
        if tensor_flops:
            counts["tensor_flops"] += weight * tensor_flops
        if integer_ops:
            counts["integer_ops"] += weight * integer_ops

    def issue(self, lanes: int, floats: float = 0, others: float = 0) -> None:
        """Count a GPU's instructions for each lane of a block. Threads that have no lane of their own do them too."""
        slots = self._weight * max(lanes, self.threads)
        if floats:
            self._counts["float_instructions"] += slots * floats
        if others:
            self._counts["other_instructions"] += slots * others
        if lanes > self.widest:
            self.widest = lanes

    def access(self, lanes: int, store: bool) -> None:
        self.step(lanes * 16)
        if not store:
            # A loop cannot have more loads in flight than it has iterations.
            exposed = 1 / min(self.stages.get(_kernel_line(), 1), self._trips) if self.stages else 1.0
            self._counts["loads"] += self._weight
            self._counts["hidden_loads"] += self._weight * (1 - exposed)
            self._exposed = max(self._exposed, exposed)

    def multiply(self) -> None:
        """Count a `tl.dot`'s wait for its operands, which is that for the least pipelined load since the last one."""
        self._counts["operand_waits"] += self._weight * self._exposed
        self._exposed = 0.0

    def move(self, footprint: Footprint, store: bool) -> None:
        counts, weight = self._counts, self._weight
        counts["cache_bytes"] += weight * footprint.sector_bytes
        counts["cache_lines"] += weight * footprint.lines
        if store:
            counts["scattered_stores"] += weight * footprint.unfilled_lines

    def touch(self, storage: torch.UntypedStorage, nbytes: int, store: bool) -> None:
        (self._stored if store else self._loaded)[storage] += self._weight * nbytes

    def contend(self, address: int, lanes: int) -> None:
        """Count an atomic instruction, by the address to which most of its lanes go."""
        self._atomics[address, self._program] += self._weight * lanes

    def work(self, resources: Launch) -> Work:
        counts = self._counts
        totals: dict[str, Any] = {name: round(counts[name]) for name in LAUNCH_COUNTS}
        launch = replace(
            resources,
            programs=math.prod(self.grid),
            serial_atomics=round(self._serial_atomics()),
            loops=tuple(sorted(self._loops)),
            overruns=self.overruns,
            ragged=self.ragged,
            **totals,
        )
        arithmetic = counts["flops"], counts["tensor_flops"]
        return Work(dict(self._loaded), dict(self._stored), counts["cache_bytes"], *arithmetic, launch)

    def _serial_atomics(self) -> float:
        """The atomics on the busiest address. One that a single sampled program uses is taken to be its own."""
        users: defaultdict[int, dict[int, float]] = defaultdict(dict)
        for (address, program), atomics in self._atomics.items():
            users[address][program] = atomics
        shared = (sum(by.values()) for by in users.values() if len(by) > 1)
        own = (atomics / self._program_weights[program] for (_, program), atomics in self._atomics.items())
        return max((*shared, *own), default=0)

    def _chosen(self, programs: int) -> Iterator[tuple[int, float]]:
        while self._waiting:
            number, self._waiting = self._waiting[0], self._waiting[1:]
            yield number, 1.0

    def _chosen_iterations(self, indices: range) -> Iterator[int]:
        return iter(indices)

    def _indices(self, number: Any) -> tuple[Any, Any, Any]:
        x, y, _ = self.grid
        return number % x, number // x % y, number // (x * y)

    @property
    def _tables(self) -> tuple[dict[Any, float], ...]:
        return self._counts, self._loaded, self._stored, self._atomics


class SamplingCounter(WorkCounter):
    """Estimates the work of a launch from a sample of its programs and iterations.

    The sample has the first and the last, where overruns happen, and a few between them, whose counts are scaled up
    to stand for the rest. A loop's first iteration stands for the rest only if nothing in it may vary.
    """

    runs_everything = False

    def __init__(
        self,
        grid: Grid,
        deadline: float,
        roughly: bool,
        thorough: bool = False,
        threads: int = Launch.threads,
        stages: Mapping[int, int] | None = None,
    ) -> None:
        super().__init__(grid, deadline, threads=threads, stages=stages)
        self._roughly = roughly
        thorough_sample = FEWEST_IF_THOROUGH, MOST_IF_THOROUGH, STEPS_IF_THOROUGH
        self._sample = thorough_sample if thorough else (FEWEST_BETWEEN, MOST_BETWEEN, STEPS_BETWEEN)
        self._left = MAX_SAMPLED_STEPS * self._sample[0] // FEWEST_BETWEEN
        self._paths: set[int] = set()  # a hash of each sampled program's branches and loop lengths
        self._path = 0
        self._fractions = (number * _GOLDEN % 1 for number in count(1))

    def programs(self) -> Iterator[Grid]:
        for indices in super().programs():
            self._path = 0
            yield indices
            self._paths.add(self._path)

    def took(self, way: object) -> None:
        self._path = hash((self._path, way))

    def work(self, resources: Launch) -> Work:
        """Add the effort of a run with values, which is far less if its programs look fit to run in batches."""
        batch = min(BATCH_LANES // self.widest, math.prod(self.grid) // 4)
        in_step = len(self._paths) == 1 and not self.runs_singly
        steps, starts = self._counts["steps"], self._counts["starts"]
        effort = steps - starts + starts * START_EFFORT / (max(batch / BATCH_STARTS, 1) if in_step else 1)
        return super().work(replace(resources, effort=round(effort)))

    def _chosen_iterations(self, indices: range) -> Iterator[int]:
        self.took(indices)
        if len(indices) <= 2:
            yield from indices
            return
        tables = self._tables
        before, variations = [dict(table) for table in tables], self._variations
        yield indices[0]
        if self._variations > variations:
            yield from self._spread(indices[1:-1])
        else:
            for table, old in zip(tables, before, strict=True):
                for key, total in table.items():
                    table[key] += (total - old.get(key, 0)) * (len(indices) - 2)
        yield indices[-1]

    def _spread(self, indices: range) -> Iterator[int]:
        """Yield one iteration from each of a few equal parts. Once these have taken long, the rest are one part."""
        outer, left = self._weight, self._left
        for parts in range(min(MOST_ITERATIONS, len(indices)), 0, -1):
            size = len(indices) if left - self._left > STEPS_IN_LOOP else len(indices) // parts
            if size:
                self._weight = outer * size
                yield indices[int(next(self._fractions) * size)]
                indices = indices[size:]
        self._weight = outer

    def contend(self, address: int, lanes: int) -> None:
        if not self.follows_values:  # made-up values would send every lane to one address
            super().contend(address, lanes)

    def repetitions(self, test: Callable[[], Any], gap: Callable[[], float | None], line: int) -> Iterator[None]:
        outer, before = self._weight, None
        for done, _ in enumerate(super().repetitions(test, gap, line)):
            if done == MAX_REPETITIONS:
                raise UnsupportedError("only a run with values can tell when this loop ends")
            now = gap()
            if done and now is not None and before is not None and abs(now) < abs(before):
                self._weight = outer * max(math.ceil(now / (before - now)), 1)
                yield
                break
            before = now
            yield
        self._weight = outer

    def step(self, lanes: int, **counts: int) -> None:
        super().step(lanes, **counts)
        self._left -= 1
        if self._left < 0:
            raise UnsupportedError("even a sample of it is too long")

    def _chosen(self, programs: int) -> Iterator[tuple[int, float]]:
        if self._roughly and programs:
            yield int(_GOLDEN * programs), programs
            return
        if programs <= 2:
            yield from super()._chosen(programs)
            return
        left = self._left
        yield 0, 1.0
        # Short programs allow a larger sample, which a kernel that skips whole tiles needs.
        inner, (fewest, most, steps) = programs - 2, self._sample
        sampled = min(max(steps // max(left - self._left, 1), fewest), most, inner)
        for number in range(1, sampled + 1):
            yield number if sampled == inner else 1 + int(number * _GOLDEN % 1 * inner), inner / sampled
        yield programs - 1, 1.0
