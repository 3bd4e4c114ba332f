"""Runs a launch's programs as a GPU might, so that a race between them spoils the result.

A GPU promises no order among programs, and need not show one another's writes until it synchronises. Both orders here
are therefore valid, and a kernel that gives a wrong result in one of them has a fault.
"""

import ctypes
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton.counter import Grid

IDLE_PASSES = 4  # of a loop that polls the same addresses, after which another program gets a turn
MAX_IDLE_PASSES = 1000


class Order(Enum):
    """An order in which a launch's programs take effect."""

    TOGETHER = auto()  # first to last, and each reads memory as it was before the launch, until it synchronises
    BACKWARD = auto()  # last to first, and each sees what the earlier ones wrote


def elements(start: int, end: int, size: int) -> NDArray[Any]:
    """The memory between two addresses, as unsigned integers of `size` bytes."""
    memory = (ctypes.c_char * ((end - start) // size * size)).from_address(start)
    return np.frombuffer(memoryview(memory), f"u{size}")


class Buffer:
    """A buffer that the launch has written to: what it holds, what it held before, and who wrote each element."""

    def __init__(self, start: int, end: int, size: int) -> None:
        self.start, self.size = start, size
        self.now = elements(start, end, size)
        self.before = self.now.copy()
        self.writers = np.zeros(len(self.now), np.int32)  # 0 for none

    def places(self, addresses: NDArray[np.uint64], mask: NDArray[Any]) -> tuple[NDArray[np.bool_], NDArray[np.int64]]:
        """Return which lanes of an access are in this buffer, and the elements that those point to."""
        offsets = addresses - np.uint64(self.start)  # one before the start wraps, and so is past the end
        lanes = (offsets < self.now.nbytes) & mask.astype(bool, copy=False)
        return lanes, offsets[lanes].astype(np.int64) // self.size


class Schedule:
    """Decides which of a launch's programs runs next, and which of the other programs' writes it sees.

    `locate` gives the start and end of the buffer that holds an address. Without it, every write is seen.
    """

    def __init__(
        self, order: Order = Order.TOGETHER, locate: Callable[[int], tuple[int, int] | None] | None = None
    ) -> None:
        self.order = order
        self.races = False  # a program read or overwrote another's value without having synchronised
        self._locate = locate
        self._buffers: dict[tuple[int, int], Buffer] = {}  # by start and element size
        self._program = self._running = self._synchronisations = 0
        self._address_sum = 0  # of each access's first lane. It grows alike in two passes that go to the same places
        self._synchronised = self._has_while = False
        self._run_next: Callable[[], bool] | None = None

    @property
    def may_wait(self) -> bool:
        """Whether the programs may wait for one another, and so rely on starting in order."""
        return self._has_while and self._synchronisations > 0

    @property
    def finds_races(self) -> bool:
        return self._locate is not None

    def run(
        self,
        programs: Iterator[Grid],
        enter: Callable[..., None],
        kernel: Callable[[], None],
        run_batch: Callable[[int], int] = lambda _: 0,
    ) -> None:
        """Run `kernel` for every program. `enter` is given a program's indices whenever that one starts or resumes.

        `run_batch` is told how many have started. It may take some more from `programs`, and returns how many it ran.
        """
        started, stack = 0, list[Grid]()

        def run_next() -> bool:
            nonlocal started
            if not (stack or self._synchronisations) and (batched := run_batch(started)):
                started += batched
                return True
            if (indices := next(programs, None)) is None:
                return False
            waiting, started = (self._program, self._synchronised), started + 1
            self._program, self._synchronised = started, False
            stack.append(indices)
            self._running = len(stack)
            enter(*stack[-1])
            kernel()
            stack.pop()
            self._running, (self._program, self._synchronised) = len(stack), waiting
            if stack:
                enter(*stack[-1])
            return True

        self._run_next = run_next
        try:
            while run_next():
                pass
        finally:
            self._run_next = None

    def passes(self, passes: Iterator[None]) -> Iterator[None]:
        """Yield a `while` loop's passes. If the loop only polls memory, it waits for other programs, so run those."""
        self._has_while = True
        idle, last = 0, None
        addresses, synchronisations = self._address_sum, self._synchronisations
        for _ in passes:
            yield
            visited = self._address_sum - addresses
            idle, last = idle + 1 if self._synchronisations > synchronisations and visited == last else 0, visited
            if idle >= IDLE_PASSES and self._locate and self._run_next and self._run_next():
                idle = 0
            elif idle > MAX_IDLE_PASSES and self._running > 1:
                raise UnsupportedError("its programs wait for one another in turn, which the simulator cannot follow")
            addresses, synchronisations = self._address_sum, self._synchronisations

    def synchronise(self) -> None:
        """Note an atomic or a volatile load. From then on, this program sees every write."""
        self._synchronised = True
        self._synchronisations += 1

    def loaded(self, addresses: NDArray[np.uint64], mask: NDArray[Any], values: NDArray[Any]) -> None:
        """Put the old value into each lane of `values` that another program wrote, if this one need not see that."""
        self._address_sum += int(addresses.flat[0])
        if self._synchronised or not self._buffers:
            return
        if (buffer := self._buffer(addresses, mask, values.itemsize, create=False)) is None:
            return
        lanes, places = buffer.places(addresses, mask)
        stale = self._by_others(buffer, places) & (buffer.before[places] != buffer.now[places])
        if stale.any():
            self.races = True
            if self.order is Order.TOGETHER:
                values.view(buffer.now.dtype)[lanes] = np.where(stale, buffer.before[places], buffer.now[places])

    def storing(self, addresses: NDArray[np.uint64], mask: NDArray[Any], values: NDArray[Any]) -> None:
        """Note a write that is about to happen."""
        self._address_sum += int(addresses.flat[0])
        if (buffer := self._buffer(addresses, mask, values.itemsize, create=True)) is None:
            return
        lanes, places = buffer.places(addresses, mask)
        if not self._synchronised and (others := self._by_others(buffer, places)).any():
            new = np.broadcast_to(values, lanes.shape)[lanes].view(buffer.now.dtype)
            self.races |= bool((others & (new != buffer.now[places])).any())
        buffer.writers[places] = self._program

    def buffers_at(self, start: int) -> list[Buffer]:
        """The written buffers that start at an address. There is one for each size of element that was stored."""
        return [buffer for buffer in self._buffers.values() if buffer.start == start]

    def buffer(self, span: tuple[int, int], size: int) -> Buffer:
        """The buffer for an argument that is about to be written to."""
        if (span[0], size) not in self._buffers:
            self._buffers[span[0], size] = Buffer(*span, size)
        return self._buffers[span[0], size]

    def _by_others(self, buffer: Buffer, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        writers = buffer.writers[places]
        others: NDArray[np.bool_] = (writers != 0) & (writers != self._program)
        return others

    def _buffer(self, addresses: NDArray[np.uint64], mask: NDArray[Any], size: int, create: bool) -> Buffer | None:
        """Find the buffer of an access's first active lane."""
        first = int(mask.argmax())
        if not (self._locate and mask.flat[first] and (span := self._locate(int(addresses.flat[first])))):
            return None
        return self.buffer(span, size) if create else self._buffers.get((span[0], size))
