"""Keeps a tensor's strides when it is copied, cast or sent. PyTorch's own copies close its gaps and undo overlaps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

ALIGNED_ELEMENTS = 128  # a further offset changes no pointer's alignment in a way that a kernel could rely on


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its memory. All figures count elements, so a layout suits any type."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    extent: int  # of the whole memory

    @staticmethod
    def of(x: torch.Tensor) -> "Layout":
        """The layout for a copy of `x`. A dense tensor needs no more of the memory around it than its alignment."""
        offset, extent = int(x.storage_offset()), x.untyped_storage().nbytes() // x.element_size()
        if not x.numel() or not any(_slack(x)):
            offset = offset % ALIGNED_ELEMENTS if x.numel() else 0
            extent = offset + x.numel()
        return Layout(tuple(x.shape), tuple(x.stride()), offset, extent)

    def empty(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        memory = torch.empty(self.extent, dtype=dtype, device=device)
        return memory.as_strided(self.shape, self.stride, self.offset).detach()


def stored(x: torch.Tensor) -> torch.Tensor:
    """A view that has each of a tensor's stored values once, and so may be written to."""
    if not x.numel():
        return x
    if 0 in x.stride():
        x = x.as_strided([size if step else 1 for size, step in zip(x.shape, x.stride(), strict=True)], x.stride())
    if all(slack >= 0 for slack in _slack(x)):
        return x
    return x.as_strided((1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)),), (1,))


def mapped(x: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> torch.Tensor:
    """Apply an elementwise function, such as a copy or a cast, and give the result the layout of `x`."""
    layout, values = Layout.of(x), stored(x)
    result = function(values)
    if result is values:
        return x
    if values is x and layout.extent == x.numel():
        return result
    stored(copy := layout.empty(result.dtype, result.device)).copy_(result.detach())
    return copy


def _slack(x: torch.Tensor) -> list[int]:
    """For each dimension, innermost first, the gap between its steps. It is negative if they may overlap."""
    gaps, span = [], 1
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1:
            gaps.append(step - span)
            span += (size - 1) * step
    return gaps
