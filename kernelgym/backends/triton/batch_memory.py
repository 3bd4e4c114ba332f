"""Loads and stores for many programs at once, which are undone unless the programs prove independent.

A batch stands only if every access is inside one argument, and no program touches an element that another one writes.
Any order then gives the same result. Otherwise the programs run one at a time, which finds their overrun or race.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelgym.backends.triton import instructions
from kernelgym.backends.triton.coalescing import batch_footprint
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.memory import Memory
from kernelgym.backends.triton.schedule import Buffer, Schedule, elements

MAX_NOTED_LANES = 2**22  # of the accesses that are kept until the batch ends


class UnbatchableError(Exception):
    """These programs cannot run together. The first `agreeing` may, and with `ever` no others of the launch can."""

    def __init__(self, agreeing: int = 0, ever: bool = False) -> None:
        self.agreeing, self.ever = agreeing, ever


@dataclass(frozen=True)
class _Access:
    """The active lanes of a load or a store."""

    span: tuple[int, int]
    places: NDArray[np.int64]  # in elements. Without a mask, they keep the block's shape
    mask: NDArray[np.bool_] | None
    shape: tuple[int, ...]


class BatchMemory:
    """One batch's view of a launch's memory. `numbers` are its programs' turns in the schedule."""

    def __init__(self, memory: Memory, schedule: Schedule, counter: WorkCounter, numbers: range) -> None:
        self._memory, self._schedule, self._counter = memory, schedule, counter
        self._numbers = np.array(numbers, np.int32)
        self._unnoted: set[tuple[int, int]] = set()  # arguments that were read while nobody had written to them
        self._noted: list[tuple[Buffer, NDArray[np.int64], NDArray[np.int32]]] = []
        self._overwritten: list[tuple[Buffer, NDArray[np.int64], NDArray[Any], NDArray[np.int32]]] = []
        self._room = MAX_NOTED_LANES

    def load(self, addresses: NDArray[np.uint64], mask: NDArray[Any] | None, other: NDArray[Any]) -> NDArray[Any]:
        """Return the values' bits, with `other` in the masked lanes."""
        size = other.itemsize
        if (access := self._access(addresses, mask, size, store=False)) is None:
            return np.array(np.broadcast_to(other, np.broadcast_shapes(addresses.shape, other.shape)))
        if buffer := self._written(access.span, size):
            self._note(buffer, access)
        else:
            self._unnoted.add(access.span)
        loaded = elements(*access.span, size).take(access.places)
        if access.mask is None:
            return loaded
        shape = np.broadcast_shapes(access.shape, other.shape)
        if shape != access.shape:  # only `other` differs between the programs
            loaded = np.tile(loaded, shape[0])
        values = np.empty(shape, loaded.dtype)
        values[:] = other.view(loaded.dtype)
        values[np.broadcast_to(access.mask, shape)] = loaded
        return values

    def store(self, addresses: NDArray[np.uint64], mask: NDArray[Any] | None, values: NDArray[Any]) -> None:
        addresses = np.broadcast_to(addresses, (len(self._numbers), *addresses.shape[1:]))
        if (access := self._access(addresses, mask, values.itemsize, store=True)) is None:
            return
        if access.span in self._unnoted:
            raise UnbatchableError
        buffer = self._written(access.span, values.itemsize) or self._schedule.buffer(access.span, values.itemsize)
        places, programs = self._note(buffer, access)
        writers = buffer.writers[places]
        if writers.any() and ((writers != 0) & (writers != programs)).any():
            raise UnbatchableError
        self._overwritten.append((buffer, places, buffer.now[places], writers))
        bits = np.broadcast_to(values.view(buffer.now.dtype), access.shape)
        buffer.now[places] = bits.ravel() if access.mask is None else bits[access.mask]
        buffer.writers[places] = programs

    def confirm(self) -> None:
        """Raise if a program touched an element that another one wrote, whether before or after."""
        for buffer, places, programs in self._noted:
            writers = buffer.writers[places]
            if ((writers != programs) & (writers != 0)).any():
                raise UnbatchableError

    def undo(self) -> None:
        for buffer, places, values, writers in reversed(self._overwritten):
            buffer.now[places], buffer.writers[places] = values, writers

    def _written(self, span: tuple[int, int], size: int) -> Buffer | None:
        buffers = self._schedule.buffers_at(span[0])
        if any(buffer.size != size for buffer in buffers):
            raise UnbatchableError(ever=True)
        return buffers[0] if buffers else None

    def _note(self, buffer: Buffer, access: _Access) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """Keep, and return, the element and the program of each active lane."""
        count, places = len(self._numbers), access.places.ravel()
        each = places.size // access.shape[0] if access.mask is None else _per_program(access.mask)
        if access.shape[0] < count:
            places = np.tile(places, count)
        programs = np.repeat(self._numbers, np.broadcast_to(each, count))
        self._room -= places.size
        if self._room < 0:
            raise UnbatchableError(agreeing=count // 4)
        self._noted.append((buffer, places, programs))
        return places, programs

    def _access(
        self, addresses: NDArray[np.uint64], mask: NDArray[Any] | None, size: int, store: bool
    ) -> _Access | None:
        """Count an access as `Memory.access` would for each program. Return None if no lane is active."""
        counter, lanes = self._counter, addresses.size // len(addresses)
        counter.issue(lanes, others=instructions.ACCESS)
        if mask is not None and mask.all():
            mask = None
        if mask is not None:
            addresses, mask = np.broadcast_arrays(addresses, mask.astype(bool, copy=False))
            counter.ragged = True
        active = addresses if mask is None else addresses[mask]
        counts = np.full(len(addresses), lanes) if mask is None else _per_program(mask)
        copies = len(self._numbers) // len(addresses)  # the programs that each row stands for
        with counter.standing_for(copies * int(np.count_nonzero(counts == 0))):
            counter.step(lanes)
        if not active.size:
            return None
        counts = counts[counts > 0]
        starts = np.cumsum(counts) - counts
        lows, highs = (reduce.reduceat(active.ravel(), starts) for reduce in (np.minimum, np.maximum))
        if not (found := self._memory.holder(int(lows.min()), int(highs.max()) + size)):
            raise UnbatchableError
        storage, start, end = found
        offsets = (active - np.uint64(start)).view(np.int64)
        if int(np.bitwise_or.reduce(offsets, axis=None)) % size:
            raise UnbatchableError(ever=True)
        reaches = (highs - lows).astype(np.int64) + size
        with counter.standing_for(copies * len(counts)):
            counter.access(lanes, store)
        with counter.standing_for(copies):
            counter.move(batch_footprint(addresses, mask, counts, reaches, size), store)
            counter.touch(storage, int(np.minimum(counts * size, reaches).sum()), store)
        return _Access((start, end), offsets >> size.bit_length() - 1, mask, addresses.shape)


def _per_program(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    return np.asarray(np.count_nonzero(mask.reshape(len(mask), -1), axis=1))
