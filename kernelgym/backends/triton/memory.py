"""Checks the bounds of the interpreter's loads and stores, and counts their bytes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from kernelgym.backends.base import OutOfBoundsError, UnsupportedError
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.devices.arena import ZONE

SECTOR = 32  # the bytes that a GPU moves at a time
FAR = 2**30  # an access this far from any tensor is taken to fault on a GPU; a near miss seldom does
NULL = 0  # the address that PyTorch gives for an empty tensor
Span = tuple[torch.UntypedStorage, int, int]


class Memory:
    """The memory that one interpreted launch may access."""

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

    def locate(self, address: int) -> tuple[int, int] | None:
        """The start and end of the argument that holds an address."""
        return next(((start, end) for _, start, end in self._spans.values() if start <= address < end), None)

    def access(
        self, addresses: NDArray[np.uint64], mask: NDArray[np.bool_], size: int, *, store: bool
    ) -> NDArray[np.bool_]:
        """Count an access of `size` bytes a lane, and return the mask of the lanes that may go ahead."""
        mask = np.broadcast_to(mask, addresses.shape).astype(bool, copy=False)
        active = addresses[mask]
        self._counter.ragged |= active.size < mask.size
        if 2 * active.size < mask.size:
            self._counter.may_vary()
        if not active.size:
            self._counter.step(addresses.size)
            return mask
        low, high = int(active.min()), int(active.max())
        reach = high + size - low
        self._counter.access(
            addresses.size, reach if reach <= active.size * size else _sector_bytes(addresses, mask), store
        )
        for storage, start, end in self._spans.values():
            if start <= low and high + size <= end:
                self._counter.touch(storage, min(active.size * size, reach), store)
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

    _near = math.inf

    def __init__(self, tensors: dict[str, torch.Tensor], counter: WorkCounter, checks_bounds: bool) -> None:
        self._starts: dict[torch.UntypedStorage, int] = {}
        super().__init__(tensors, list, counter, checks_bounds)

    def access(
        self, addresses: NDArray[np.uint64], mask: NDArray[np.bool_], size: int, *, store: bool
    ) -> NDArray[np.bool_]:
        return np.zeros_like(super().access(addresses, mask, size, store=store))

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


def _sector_bytes(addresses: NDArray[np.uint64], mask: NDArray[np.bool_]) -> int:
    """The bytes of the sectors that an access touches.

    Neighbouring lanes share sectors along whichever axis needs the fewest, as in the compiler's layouts.
    """
    sectors = addresses // SECTOR
    orders = (sectors[mask], sectors.T[mask.T]) if sectors.ndim > 1 else (sectors[mask],)
    return SECTOR * (1 + min(int(np.count_nonzero(order[1:] != order[:-1])) for order in orders))
