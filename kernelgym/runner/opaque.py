"""Infers what an extension's kernels did from the buffers that change, since the tracer cannot see those kernels."""

from dataclasses import dataclass, field
from weakref import WeakSet

import torch

from kernelgym.runner.checksums import Checksum
from rewards.evidence import Op, OpKind


@dataclass
class OpaqueCall:
    """One call of an extension's function.

    The call may have read any buffer that it was given, or that a PyTorch operator inside it has touched.
    """

    name: str
    storages: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)
    _buffers: dict[int, int] = field(default_factory=dict)  # their bytes, by number
    _values: set[Checksum] = field(default_factory=set)

    def reach(self, storage: torch.UntypedStorage, buffer: int, values: Checksum) -> None:
        self.storages.add(storage)
        self._buffers[buffer] = storage.nbytes()
        self._values.add(values)

    def wrote(self, buffer: int, values: Checksum) -> Op:
        reads, traffic = tuple({*self._buffers, buffer}), sum(self._buffers.values())
        return Op(self.name, OpKind.KERNEL, reads, (buffer,), traffic, only_copies=values in self._values)

    def returned(self, buffers: tuple[int, ...]) -> Op:
        """Record the buffers that the call returned as possible copies.

        A kernel may have rewritten them with the values that were already there, and only other inputs can tell.
        """
        return Op(self.name, OpKind.KERNEL, buffers, buffers, sum(self._buffers.values()), only_copies=True)
