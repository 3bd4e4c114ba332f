"""Checks the bounds of the interpreter's loads and stores, and counts their bytes."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from kernelgym.backends.base import OutOfBoundsError, UnsupportedError
from kernelgym.backends.triton import instructions
from kernelgym.backends.triton.coalescing import footprint
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.devices.arena import ZONE

FAR = 2**30  # an access this far from any tensor is taken to fault on a GPU; a near miss seldom does
NULL = 0  # the address that PyTorch gives for an empty tensor
Span = tuple[torch.UntypedStorage, int, int]


class Memory:
    """The memory that one interpreted launch may access."""

    is_real = True
    _near: float = ZONE  # further off, the nearest tensor depends on the allocator, so errors name none

    def __init__(
        self,
        tensors: dict[str, torch.Tensor],
        other_storages: Callable[[], list[torch.UntypedStorage]],
        counter: WorkCounter,
        checks_bounds: bool,
    ) -> None:
        self._spans = {
            name: self._span(tensor.untyped_storage()) if tensor.numel() else (tensor.untyped_storage(), NULL, NULL)
            for name, tensor in tensors.items()
        }
        self._other_storages = other_storages
        self._counter = counter
        self._checks_bounds = checks_bounds

    def address(self, tensor: torch.Tensor) -> int:
        if not tensor.numel():
            return NULL
        return self._span(tensor.untyped_storage())[1] + int(tensor.storage_offset()) * tensor.element_size()

    @property
    def is_disjoint(self) -> bool:
        """Whether any two arguments have either the same memory or none in common."""
        spans = sorted({span[1:] for span in self._spans.values()})
        return all(end <= start for (_, end), (start, _) in pairwise(spans))

    def locate(self, address: int) -> tuple[int, int] | None:
        """The start and end of the argument that holds an address."""
        span = self.holder(address, address + 1)
        return span and span[1:]

    def holder(self, low: int, high: int) -> Span | None:
        """The argument that holds all the bytes from `low` up to `high`."""
        for span in self._spans.values():
            if span[1] <= low and high <= span[2]:
                return span
        return None

    def access(
        self, addresses: NDArray[np.uint64], mask: NDArray[np.bool_], size: int, *, store: bool
    ) -> NDArray[np.bool_]:
        """Count an access of `size` bytes a lane, and return the mask of the lanes that may go ahead."""
        if mask.shape != addresses.shape or mask.dtype != bool:
            mask = np.broadcast_to(mask, addresses.shape).astype(bool, copy=False)
        counter, lanes, count = self._counter, mask.size, int(np.count_nonzero(mask))
        counter.issue(lanes, others=instructions.ACCESS)
        counter.ragged |= count < lanes
        if 2 * count < lanes:
            counter.may_vary()
        if not count:
            counter.step(lanes)
            return mask
        active = addresses if count == lanes else addresses[mask]
        low, high = (active.item(),) * 2 if count == 1 else (int(active.min()), int(active.max()))
        reach = high + size - low
        counter.access(lanes, store)
        counter.move(footprint(addresses, None if count == lanes else mask, count, reach, size), store)
        if span := self.holder(low, high + size):
            counter.touch(span[0], min(count * size, reach), store)
            return mask
        # Lanes may point into several tensors, and through a table of pointers into ones that are no argument.
        stray = mask.copy()
        for storage, start, end in (*self._spans.values(), *map(self._span, self._other_storages())):
            inside = stray & (addresses >= start) & (addresses <= max(end - size, 0))
            if count := int(inside.sum()):
                self._counter.touch(storage, count * size, store)
                stray &= ~inside
        if stray.any():
            self._counter.overruns = True
            self._on_stray(int(addresses[stray].view(np.int64)[0]), int(stray.sum()), size, store)
        return mask & ~stray  # a stray lane must not reach the process's own memory

    def _on_stray(self, address: int, lanes: int, size: int, store: bool) -> None:
        if self._checks_bounds or self._is_null(address):
            raise self._error(address, lanes, size, store)

    def _is_null(self, address: int) -> bool:
        """Whether an address comes from an empty tensor's pointer. A GPU always faults there."""
        nearest = min(self._spans.values(), key=lambda span: _distance(address, span), default=None)
        return nearest is not None and nearest[1] == NULL and abs(address) <= FAR

    def _error(self, address: int, lanes: int, size: int, store: bool) -> OutOfBoundsError:
        what = f"out-of-bounds {'store' if store else 'load'} in {lanes} lanes"
        if all(_distance(address, span) > self._near for span in self._spans.values()):
            return OutOfBoundsError(f"{what}, far from any of its tensors")
        name, (_, start, end) = min(self._spans.items(), key=lambda item: _distance(address, item[1]))
        offset = (address - start) // size
        hint = ". 32-bit offsets overflow at this size" if offset < -FAR // size else ""
        return OutOfBoundsError(f"{what}: offset {offset} of {name}, which has {(end - start) // size} elements{hint}")

    def _span(self, storage: torch.UntypedStorage) -> Span:
        return storage, storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class MetaMemory(Memory):
    """Memory for meta tensors, with made-up addresses. Accesses are counted and checked, but never performed."""

    is_real = False
    _near = math.inf

    def __init__(self, tensors: dict[str, torch.Tensor], counter: WorkCounter, checks_bounds: bool) -> None:
        self._starts: dict[torch.UntypedStorage, int] = {}
        super().__init__(tensors, list, counter, checks_bounds)

    def access(
        self, addresses: NDArray[np.uint64], mask: NDArray[np.bool_], size: int, *, store: bool
    ) -> NDArray[np.bool_]:
        return np.zeros(super().access(addresses, mask, size, store=store).shape, bool)

    def _on_stray(self, address: int, lanes: int, size: int, store: bool) -> None:
        if self._counter.follows_values:
            raise UnsupportedError("its addresses may depend on values")
        if all(_distance(address, span) > FAR for span in self._spans.values()):
            raise self._error(address, lanes, size, store)
        super()._on_stray(address, lanes, size, store)

    def _span(self, storage: torch.UntypedStorage) -> Span:
        start = self._starts.setdefault(storage, (len(self._starts) + 1) << 48)
        return storage, start, start + storage.nbytes()


def _distance(address: int, span: Span) -> int:
    return min(abs(address - span[1]), abs(address - span[2]))
