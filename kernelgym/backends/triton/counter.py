"""Chooses which programs and loop iterations the interpreter runs, and counts their work."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from kernelgym.backends.base import InterpreterLimitError, UnsupportedError, Work
from rewards.evidence import Launch

Grid = tuple[int, int, int]
LANES_PER_STEP = 8192  # NumPy takes as long for these as the interpreter takes to start an instruction
FEWEST_BETWEEN, MOST_BETWEEN, STEPS_BETWEEN = 3, 16, 1500  # sampled programs between the first and the last
FEWEST_IF_THOROUGH, MOST_IF_THOROUGH, STEPS_IF_THOROUGH = 12, 32, 20_000
MOST_ITERATIONS, STEPS_IN_LOOP = 8, 200  # sampled between a loop's first and last, if they may differ
MAX_REPETITIONS = 64  # of a `while` loop whose end cannot be foreseen
MAX_SAMPLED_STEPS = 50_000
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples are spread evenly, and line up with no tiling


class WorkCounter:
    """Counts the work of one launch, in which every program and every iteration runs."""

    def __init__(self, grid: Grid, deadline: float = math.inf, backward: bool = False) -> None:
        self.grid, self._backward = grid, backward
        self.overruns = self.ragged = False
        self.follows_values = False  # integers came from memory, so addresses may depend on the data
        self._deadline = deadline
        self._weight = 1.0  # how many programs and iterations this one stands for
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._loaded: defaultdict[torch.UntypedStorage, float] = defaultdict(float)
        self._stored: defaultdict[torch.UntypedStorage, float] = defaultdict(float)
        self._atomics: defaultdict[tuple[int, int], float] = defaultdict(float)  # by address and program
        self._program, self._program_weights = 0, dict[int, float]()
        self._variations = 0
        self._loops: set[int] = set()

    def programs(self) -> Iterator[Grid]:
        x, y, _ = self.grid
        for number, weight in self._chosen(math.prod(self.grid)):
            if time.monotonic() > self._deadline:
                raise InterpreterLimitError
            self._program, self._weight, self._program_weights[number] = number, weight, weight
            yield number % x, number // x % y, number // (x * y)

    def may_vary(self) -> None:
        """Note a branch, a loop or a sparse mask, any of which may do more work the next time that it is reached."""
        self._variations += 1

    def iterations(self, indices: range, line: int) -> Iterator[int]:
        self.may_vary()
        if len(indices) > 1:
            self._loops.add(line)
        return iter(indices)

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
        counts["flops"] += weight * flops
        counts["tensor_flops"] += weight * tensor_flops
        counts["integer_ops"] += weight * integer_ops

    def access(self, lanes: int, sector_bytes: int, store: bool) -> None:
        self.step(lanes * 16)
        self._counts["cache_bytes"] += self._weight * sector_bytes
        self._counts["loads"] += self._weight * (not store)

    def touch(self, storage: torch.UntypedStorage, nbytes: int, store: bool) -> None:
        (self._stored if store else self._loaded)[storage] += self._weight * nbytes

    def contend(self, address: int, lanes: int) -> None:
        """Count an atomic instruction, by the address to which most of its lanes go."""
        self._atomics[address, self._program] += self._weight * lanes

    def work(self, resources: Launch) -> Work:
        counts = self._counts
        launch = replace(
            resources,
            programs=math.prod(self.grid),
            loads=round(counts["loads"]),
            steps=round(counts["steps"]),
            integer_ops=round(counts["integer_ops"]),
            serial_atomics=round(self._serial_atomics()),
            loops=tuple(sorted(self._loops)),
            overruns=self.overruns,
            ragged=self.ragged,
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
        return ((number, 1.0) for number in range(programs)[:: -1 if self._backward else 1])


class SamplingCounter(WorkCounter):
    """Estimates the work of a launch from a sample of its programs and iterations.

    The sample has the first and the last, where overruns happen, and a few between them, whose counts are scaled up
    to stand for the rest. A loop's first iteration stands for the rest only if nothing in it may vary.
    """

    def __init__(self, grid: Grid, deadline: float, roughly: bool, thorough: bool = False) -> None:
        super().__init__(grid, deadline)
        self._roughly = roughly
        thorough_sample = FEWEST_IF_THOROUGH, MOST_IF_THOROUGH, STEPS_IF_THOROUGH
        self._sample = thorough_sample if thorough else (FEWEST_BETWEEN, MOST_BETWEEN, STEPS_BETWEEN)
        self._left = MAX_SAMPLED_STEPS * self._sample[0] // FEWEST_BETWEEN
        self._fractions = (number * _GOLDEN % 1 for number in count(1))

    def iterations(self, indices: range, line: int) -> Iterator[int]:
        super().iterations(indices, line)
        if len(indices) <= 2:
            yield from indices
            return
        tables: tuple[dict[Any, float], ...] = self._counts, self._loaded, self._stored, self._atomics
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
