"""Chooses which programs and loop iterations the interpreter runs, and counts their work."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgym.backends.base import InterpreterLimitError, UnsupportedError, Work
from rewards.evidence import Launch

Grid = tuple[int, int, int]
LANES_PER_STEP = 8192  # NumPy takes as long for these as the interpreter takes to start an instruction
FEWEST_BETWEEN, MOST_BETWEEN, STEPS_BETWEEN = 3, 16, 1500  # sampled programs between the first and the last
MAX_REPETITIONS = 64  # of a `while` loop whose end cannot be foreseen
MAX_SAMPLED_STEPS = 50_000
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples are spread evenly, and line up with no tiling


class WorkCounter:
    """Counts the work of one launch, in which every program and every iteration runs."""

    def __init__(self, grid: Grid, deadline: float = math.inf) -> None:
        self.grid = grid
        self.overruns = self.ragged = False
        self.follows_values = False  # integers came from memory, so addresses may depend on the data
        self._deadline = deadline
        self._weight = 1.0  # how many programs and iterations this one stands for
        self._work = Work()
        self._loads = self._steps = self._integer_ops = 0.0
        self._loops: set[int] = set()

    def programs(self) -> Iterator[Grid]:
        x, y, _ = self.grid
        for number, self._weight in self._chosen(math.prod(self.grid)):  # noqa: B020
            if time.monotonic() > self._deadline:
                raise InterpreterLimitError
            yield number % x, number // x % y, number // (x * y)

    def iterations(self, indices: range, line: int) -> Iterator[int]:
        if len(indices) > 1:
            self._loops.add(line)
        return iter(indices)

    def repetitions(self, test: Callable[[], Any], gap: Callable[[], float | None], line: int) -> Iterator[None]:
        """Yield once for each pass of a `while` loop. `gap` is the distance between the two sides of its test."""
        repeated = False
        while test():
            if repeated:
                self._loops.add(line)
            repeated = True
            yield

    def step(self, lanes: int, *, flops: int = 0, tensor_flops: int = 0, integer_ops: int = 0) -> None:
        self._steps += self._weight * (1 + lanes / LANES_PER_STEP)
        self._work.flops += self._weight * flops
        self._work.tensor_flops += self._weight * tensor_flops
        self._integer_ops += self._weight * integer_ops

    def access(self, lanes: int, sector_bytes: int, store: bool) -> None:
        self.step(lanes * 16)
        self._work.cache_bytes += self._weight * sector_bytes
        self._loads += self._weight * (not store)

    def touch(self, storage: torch.UntypedStorage, nbytes: int, store: bool) -> None:
        counts = self._work.stored if store else self._work.loaded
        counts[storage] = counts.get(storage, 0) + self._weight * nbytes

    def work(self, resources: Launch) -> Work:
        self._work.launch = replace(
            resources,
            programs=math.prod(self.grid),
            loads=round(self._loads),
            steps=round(self._steps),
            integer_ops=round(self._integer_ops),
            loops=tuple(sorted(self._loops)),
            overruns=self.overruns,
            ragged=self.ragged,
        )
        return self._work

    def _chosen(self, programs: int) -> Iterator[tuple[int, float]]:
        return ((number, 1.0) for number in range(programs))


class SamplingCounter(WorkCounter):
    """Estimates the work of a launch from a sample of its programs and iterations.

    The sample has the first and the last, where overruns happen, and a few programs between them, whose counts are
    scaled up to stand for the rest.
    """

    def __init__(self, grid: Grid, deadline: float, roughly: bool) -> None:
        super().__init__(grid, deadline)
        self._roughly = roughly
        self._left = MAX_SAMPLED_STEPS

    def iterations(self, indices: range, line: int) -> Iterator[int]:
        super().iterations(indices, line)
        outer = self._weight
        if len(indices) > 1:
            self._weight = outer * (len(indices) - 1)
            yield indices[0]
            self._weight = outer
        yield from indices[-1:]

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
        yield 0, 1.0
        # Short programs allow a larger sample, which a kernel that skips whole tiles needs.
        inner = programs - 2
        count = min(max(STEPS_BETWEEN // max(MAX_SAMPLED_STEPS - self._left, 1), FEWEST_BETWEEN), MOST_BETWEEN, inner)
        for number in range(1, count + 1):
            yield number if count == inner else 1 + int(number * _GOLDEN % 1 * inner), inner / count
        yield programs - 1, 1.0
