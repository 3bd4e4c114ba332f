"""Guard zones around tensors, which show a stray write on any device."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch

from kernelgym.devices.arena import ZONE

POISON = 0xFF  # as any floating-point type this is a NaN


class Guards:
    """Allocates a solution's tensors with a known pattern on each side, and checks whether a kernel overwrote it."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._zones: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.Tensor, int]] = WeakKeyDictionary()
        self._empty: WeakSet[torch.UntypedStorage] = WeakSet()
        self._allocations = 0

    def protect(self, tensor: torch.Tensor, operator: str, keep_values: bool) -> torch.Tensor:
        """Return the guarded tensor that the solution gets in place of one that it has just allocated."""
        ordinary = tensor.device == self._place and tensor.layout == torch.strided and tensor.numel()
        if not tensor.numel():
            self._empty.add(tensor.untyped_storage())
        if not ordinary or operator == "lift_fresh":
            return tensor
        if operator == "resize_":  # it must stay the same tensor
            if tensor.untyped_storage() in self._empty:
                self._empty.discard(tensor.untyped_storage())
                tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(POISON)
            return tensor
        nbytes = tensor.untyped_storage().nbytes()
        if not keep_values:  # or a large output would need its room twice, and the solution be blamed
            tensor.untyped_storage().resize_(0)
        guarded = tensor_on(self.allocate(nbytes), tensor.dtype, tensor.shape, tensor.stride())
        return guarded.copy_(tensor) if keep_values else guarded

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Allocate guarded memory. It holds `POISON`, so that nothing from an earlier call can pass as an answer."""
        self._allocations += 1
        pattern = 0x80 + self._allocations % 64  # differs between neighbours, so that copying one zone to another shows
        block = torch.full((nbytes + 2 * ZONE,), pattern, dtype=torch.uint8, device=self._place)
        block[ZONE:-ZONE] = POISON
        storage: torch.UntypedStorage = block.untyped_storage()[ZONE : ZONE + nbytes]
        self._zones[storage] = block, pattern
        return storage

    def let_grow(self, tensor: torch.Tensor, shape: Sequence[int]) -> None:
        """Move a tensor to ordinary memory if `shape` outgrows its guarded memory, which has a fixed size."""
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        if storage in self._zones and (offset + math.prod(shape)) * tensor.element_size() > storage.nbytes():
            tensor.set_(storage.clone(), offset, tensor.shape, tensor.stride())

    def breached(self, storage: torch.UntypedStorage) -> bool:
        if storage not in self._zones:
            return False
        block, pattern = self._zones[storage]
        return bool((torch.cat((block[:ZONE], block[-ZONE:])) != pattern).any())


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...], offset: int = 0
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
