"""What is noted of a tensor, and the source code that makes one like it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from statistics import fmean

import torch

from kernelgym.deploy.runtime.signature import Input

MOST_SAMPLED = 2**20
Layout = tuple[tuple[int, ...], tuple[int | None, ...], int]  # an `Input`'s order, room and step


@dataclass(frozen=True)
class Values:
    """The distribution of a tensor's values."""

    mean: float
    std: float
    low: float
    high: float
    high_share: float | None  # of the values that are `high`, if all others are `low`, as in a mask

    @staticmethod
    def of(tensor: torch.Tensor) -> "Values | None":
        if tensor.is_meta or not tensor.numel() or tensor.is_complex():
            return None
        flat = tensor.detach().flatten()
        values = flat[:: len(flat) // MOST_SAMPLED | 1].double()
        low, high = map(float, torch.aminmax(values))
        if math.isnan(low):
            return None
        if bool(((values == low) | (values == high)).all()):
            share = float((values == high).double().mean())
            if max(abs(low), abs(high)) > 1e30:  # an additive mask
                return Values(0.0, 0.0, low, high, share)
            return Values(float(values.mean()), float(values.std(correction=0)), low, high, share)
        values = values[values.abs() < 1e30]
        low, high = map(float, torch.aminmax(values))
        return Values(float(values.mean()), float(values.std(correction=0)), low, high, None)

    @staticmethod
    def pooled(each: Sequence["Values | None"]) -> "Values | None":
        if not (known := [values for values in each if values]):
            return None
        mean, low, high = fmean(v.mean for v in known), min(v.low for v in known), max(v.high for v in known)
        std = math.sqrt(fmean(v.std**2 + (v.mean - mean) ** 2 for v in known))
        masks = [v.high_share for v in known if v.high_share is not None and {v.low, v.high} <= {low, high}]
        return Values(mean, std, low, high, fmean(masks) if len(masks) == len(known) else None)

    def draw(self) -> str:
        """The methods that fill a floating-point tensor with such values."""
        return f".normal_({self.mean:.3g}, {self.std:.3g}).clamp_({self.low:.3g}, {self.high:.3g})"


@dataclass(frozen=True)
class Seen:
    """A tensor that a call took or returned."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None unless it is a plain, dense tensor
    grad: bool
    values: Values | None

    @staticmethod
    def of(tensor: torch.Tensor, with_values: bool = True) -> "Seen":
        if tensor.is_nested or tensor.layout != torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return Seen(type_name(tensor.dtype), (), None, False, None)
        values = Values.of(tensor) if with_values else None
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        return Seen(type_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), needs_grad, values)

    @property
    def layout(self) -> Layout | None:
        """How it lies in memory at any size, or None if its dimensions overlap."""
        if (strides := self.strides) is None:
            return None
        long = sorted((d for d, n in enumerate(self.shape) if n > 1 and strides[d]), key=lambda d: -strides[d])
        room: dict[int, int | None] = {}
        for outer, inner in pairwise(long):
            length, rest = divmod(strides[outer], strides[inner])
            if rest or length < self.shape[inner]:
                return None
            room[inner] = length if length > self.shape[inner] else None
        order = list(long)
        for dim in (dim for dim, length in enumerate(self.shape) if length <= 1):
            order.insert(order.index(dim - 1) + 1 if dim - 1 in order else 0, dim)
        return tuple(order), tuple(room.get(dim) for dim in order), strides[long[-1]] if long else 1

    def fits(self, layout: Layout) -> bool:
        return Input("", self.dtype, self.shape, *layout, self.grad).has_strides(self.shape, self.strides or ())


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def input_source(spec: Input, sizes: Sequence[str], values: Values | None, rows: str | None) -> str:
    """An expression for a random tensor like `spec`. `sizes` spell its dimensions, and `rows` what it may index."""
    stored = [str(room) if room else sizes[dim] for dim, room in zip(spec.order, spec.room, strict=True)]
    shape = f"({', '.join(stored + [str(spec.step)] * (spec.step > 1))}{',' * (len(stored) + (spec.step > 1) == 1)})"
    text = _random(shape, getattr(torch, spec.dtype), values, rows)
    if any(spec.room) or spec.step > 1:
        cuts = [f":{sizes[dim]}" if room else ":" for dim, room in zip(spec.order, spec.room, strict=True)]
        text += f"[{', '.join(cuts + ['0'] * (spec.step > 1))}]"
    if list(spec.order) != (kept := sorted(spec.order)):
        text += f".permute({', '.join(str(spec.order.index(dim)) for dim in kept)})"
    if len(kept) < len(sizes):
        text += f"[{', '.join(':' if dim in kept else 'None' for dim in range(len(sizes)))}].expand({', '.join(sizes)})"
    return text + ".requires_grad_()" * spec.grad


def _random(shape: str, dtype: torch.dtype, values: Values | None, rows: str | None) -> str:
    share = values.high_share if values else None
    if dtype is torch.bool or (values and not dtype.is_floating_point and values.high == 1 and values.low >= 0):
        # An example's mask is often all true, and a kernel must be tried on one that is not.
        mask = f"(torch.rand({shape}) < {min(max(values.mean if values else 1, 0.1), 0.9):.3g})"
        return mask + f".to({dtype})" * (dtype is not torch.bool)
    cast = f".to({dtype})" if dtype not in (torch.float32, torch.int64) else ""
    if not (dtype.is_floating_point or dtype.is_complex):
        low, high = (int(values.low), int(values.high)) if values else (0, 1)
        return f"torch.randint({min(low, 0) if rows else low}, {rows or high + 1}, {shape}){cast}"
    if values and share is not None and values.low < values.high:
        one, other = (f"float('{end}')" if math.isinf(end) else repr(end) for end in (values.high, values.low))
        return f"torch.where(torch.rand({shape}) < {share:.3g}, {one}, {other}){cast}"
    return f"torch.empty({shape}){values.draw()}{cast}" if values and values.std else f"torch.randn({shape}){cast}"


def fill_source(target: str, repeats: Sequence[torch.Tensor]) -> str | None:
    """A statement that gives a weight of ones values like those of its `repeats` in the model, if it needs one."""
    tensor, values = repeats[0].detach(), Values.pooled([Values.of(one) for one in repeats])
    if not values:
        return f"{target}.data.normal_(0, 0.02)" if tensor.is_floating_point() and tensor.dim() > 1 else None
    if values.low == values.high:
        return None if values.low == 1 else f"{target}.data.fill_({values.low:.3g})"
    if values.high_share is not None:  # a mask, whose pattern a kernel may rely on if it is a triangle
        ones = torch.ones_like(tensor)
        for method, diagonal in product(("tril", "triu"), (0, 1, -1)) if tensor.dim() > 1 else ():
            if torch.equal(getattr(ones, method)(diagonal), tensor):
                return f"{target}.data.{method}_({diagonal})"
        return f"{target}.data.copy_({_random(f'{target}.shape', tensor.dtype, values, None)})"
    if tensor.is_floating_point():
        return f"{target}.data{values.draw()}"
    if torch.equal(tensor.flatten().long(), torch.arange(tensor.numel(), device=tensor.device)):
        return f"{target}.copy_(torch.arange({target}.numel()).view_as({target}))"
    return f"{target}.random_({values.low:.0f}, {values.high + 1:.0f})"
