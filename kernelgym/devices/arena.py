"""Memory that the referee shares with one runner. It carries tensors as raw bytes, and never the right answers."""

import fcntl
import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

ALIGNMENT = 512  # what CUDA's allocator gives; Triton compiles other kernels for pointers that are less aligned
ZONE = 8 * ALIGNMENT  # the bytes that guard each side of a tensor


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's type and shape, without its values."""

    dtype: str
    shape: tuple[int, ...]
    key: str = ""  # for an output in a dict or a record, the keys that lead to it

    @staticmethod
    def of(tensor: torch.Tensor, key: str = "") -> "TensorSpec":
        return TensorSpec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), key)

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def space_for(tensors: Sequence[torch.Tensor]) -> int:
    return sum(round_up(TensorSpec.of(tensor).nbytes) for tensor in tensors)


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """A tensor's dimensions, from outermost in memory to innermost. Copying in this order needs no transpose."""
    dimensions = range(tensor.dim())
    return tuple(dimensions if tensor.is_contiguous() else sorted(dimensions, key=lambda d: -tensor.stride()[d]))


class Arena:
    """A block of shared memory behind a file descriptor. Each side opens it as `type(arena)(fd, size)`."""

    memory: torch.Tensor

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size

    def views(self, specs: Sequence[TensorSpec], orders: Sequence[Sequence[int]] = ()) -> list[torch.Tensor]:
        """Lay tensors out in a row in the arena. Each is contiguous, or in its `memory_order` from `orders`."""
        views, offset = [], 0
        for spec, order in zip(specs, orders or [range(len(spec.shape)) for spec in specs], strict=True):
            flat = self.memory[offset : offset + spec.nbytes].view(spec.torch_dtype)
            views.append(flat.view([spec.shape[d] for d in order]).permute([order.index(d) for d in sorted(order)]))
            offset += round_up(spec.nbytes)
        return views

    def write(self, tensors: Sequence[torch.Tensor], orders: Sequence[Sequence[int]] = ()) -> None:
        for view, tensor in zip(self.views(list(map(TensorSpec.of, tensors)), orders), tensors, strict=True):
            view.copy_(tensor.detach())

    def close(self) -> None:
        del self.memory
        os.close(self.fd)


class HostArena(Arena):
    """An arena in the host's memory."""

    def __init__(self, fd: int, size: int) -> None:
        super().__init__(fd, size)
        self.memory = torch.frombuffer(mmap.mmap(fd, size), dtype=torch.uint8)

    @classmethod
    def create(cls, size: int) -> Self:
        size = max(size, ALIGNMENT)
        fd = os.memfd_create("kernelgym-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, size)
        # A runner that could shrink the file would kill the referee with SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return cls(fd, size)
