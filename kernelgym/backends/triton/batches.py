"""Runs many of a launch's programs in one pass through the kernel, wherever that gives the same result."""

from collections.abc import Callable
from typing import Any

from kernelgym.backends.triton.batch_builder import BatchBuilder
from kernelgym.backends.triton.batch_memory import BatchMemory, UnbatchableError
from kernelgym.backends.triton.builder import Builder
from kernelgym.backends.triton.counter import BATCH_LANES, WorkCounter

FEWEST_PROGRAMS, FIRST_PROGRAMS, MOST_PROGRAMS = 3, 32, 4096
GROWTH = 8


class Batches:
    """Chooses the batches of one launch. They grow while they succeed, and are tried ever more rarely while they fail.

    A failed batch leaves no trace, so errors and races are always those of programs that ran one at a time.
    """

    def __init__(self, builder: Any, kernel: Callable[[], None]) -> None:
        self._builder, self._kernel = builder, kernel
        self._counter: WorkCounter = builder.counter
        self._size = FIRST_PROGRAMS
        self._wait = self._next_wait = 1  # programs to run singly. The first shows the blocks' sizes and the outputs
        self._possible = self._counter.runs_everything and builder.schedule.finds_races and builder.memory.is_disjoint

    def run(self, done: int) -> int:
        """Run some of the programs that follow the first `done`, and return how many that were."""
        self._wait -= 1
        if not self._possible or self._wait >= 0:
            return 0
        size = min(self._size, MOST_PROGRAMS, BATCH_LANES // self._counter.widest, self._counter.left)
        while size >= FEWEST_PROGRAMS:
            try:
                self._run(done, size)
            except UnbatchableError as error:
                self._possible = not error.ever
                self._size = size = error.agreeing
            except Exception:  # noqa: BLE001 - if the fault is the kernel's, a single program will meet it again
                self._possible, size = False, 0
            else:
                self._size, self._next_wait = GROWTH * size, max(self._next_wait - size // FEWEST_PROGRAMS, 1)
                return size
        self._size, self._wait, self._next_wait = FIRST_PROGRAMS, self._next_wait - 1, 2 * self._next_wait
        return 0

    def _run(self, done: int, size: int) -> None:
        builder, counter = self._builder, self._counter.for_batch(size)
        batch = BatchMemory(builder.memory, builder.schedule, counter, range(done + 1, done + size + 1))
        builder.indices = self._counter.upcoming(size)
        builder.__class__, builder.counter, builder.batch = BatchBuilder, counter, batch
        try:
            self._kernel()
            batch.confirm()
        except BaseException:
            batch.undo()
            raise
        finally:
            builder.__class__, builder.counter, builder.batch = Builder, self._counter, None
        self._counter.absorb(counter, size)
