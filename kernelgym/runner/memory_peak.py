"""Counts the memory that a call's tensors take, in the same way on every device."""

import weakref
from collections.abc import Iterable

import torch


class MemoryPeak:
    """The most bytes that some buffers have held at once. A buffer counts until it is freed."""

    def __init__(self) -> None:
        self.peak = self._held = 0

    def hold(self, storages: Iterable[torch.UntypedStorage]) -> None:
        for storage in storages:
            self._held += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _release(self, nbytes: int) -> None:
        self._held -= nbytes
