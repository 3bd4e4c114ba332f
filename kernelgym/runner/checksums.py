"""Checksums of buffers, which reveal any write that bypassed the tracer."""

from weakref import WeakKeyDictionary

import torch

Checksum = tuple[int, ...]


def checksum(storage: torch.UntypedStorage) -> Checksum:
    """Checksum a buffer. Summing two subsets as well as all words makes reordered values differ too."""
    size = storage.nbytes()
    raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    # In 64 bits, since a sum over a narrower type first makes a wider copy of it all.
    words, rest = raw[: size - size % 8].view(torch.int64), raw[size - size % 8 :]
    sums = torch.stack((words.sum(), words[: len(words) // 3].sum(), words[::7].sum()))
    return size, *torch.cat((sums, rest)).tolist()


class ChecksumTable:
    """The checksum that each live buffer had when the tracer last saw it."""

    def __init__(self) -> None:
        self._checksums: WeakKeyDictionary[torch.UntypedStorage, Checksum] = WeakKeyDictionary()

    def note(self, storage: torch.UntypedStorage) -> Checksum:
        current = self._checksums[storage] = checksum(storage) if storage.device.type != "meta" else ()
        return current

    def last(self, storage: torch.UntypedStorage) -> Checksum | None:
        """The buffer's last noted checksum, or None if the buffer was never seen."""
        return self._checksums.get(storage)

    def forget(self, storage: torch.UntypedStorage) -> None:
        self._checksums.pop(storage, None)

    def storages(self) -> list[torch.UntypedStorage]:
        return list(self._checksums)
