"""Finds where a solution keeps each of the reference's weights, so that gradients and statistics can be compared.

Weights are paired by their values, so a solution may rename, reshape, transpose or concatenate them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

import torch

from kernelgym.runner.dtypes import computable, is_castable

MAX_PERMUTED_DIMS = 5


@dataclass(frozen=True)
class Place:
    """The part of one of a model's tensors that holds one of the reference's weights."""

    name: str
    shape: tuple[int, ...] | None = None  # of the weight, with its dimensions in `order`
    order: tuple[int, ...] = ()
    part: tuple[int, int, int] | None = None  # a dimension, a start and a length

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Lay out the tensor, or its gradient, as the reference's weight is laid out."""
        if self.shape is None:
            return tensor
        part = torch.narrow(tensor, *self.part) if self.part else tensor
        return torch.reshape(part, self.shape).permute([self.order.index(dim) for dim in range(len(self.order))])


def pair(wanted: Mapping[str, torch.Tensor], own: Mapping[str, torch.Tensor]) -> dict[str, list[Place]]:
    """List the places among `own` that hold the values of each wanted tensor, the likeliest first."""
    own = {name: x for name, x in own.items() if not torch.nn.parameter.is_lazy(x) and x.numel()}
    firsts = {name: _first(x) for name, x in own.items()}  # no permutation moves the first element
    found: dict[str, list[Place]] = {}
    for key, weight in wanted.items():
        fitting = {name: x for name, x in own.items() if x.numel() == weight.numel() and _same_kind(x, weight)}
        first = {dtype: _first(weight, dtype) for dtype in {x.dtype for x in fitting.values()}}
        alike = (name for name, x in fitting.items() if firsts[name] == first[x.dtype])
        found[key] = [place for name in alike if (place := next(_wholes(name, own[name], weight), None))]
    spare = [name for name in own if not any(place.name == name for places in found.values() for place in places)]
    for key, weight in wanted.items():
        found[key] += [place for name in spare for place in _parts(name, own[name], weight)]
    _break_ties(found)
    return found


def _break_ties(found: dict[str, list[Place]]) -> None:
    """Where weights have equal values, pair them by name, or else in order."""
    taken: set[Place] = set()
    for key, places in found.items():
        places.sort(key=lambda place: (place.name != key, place.name in found, place in taken))
        taken.update(places[:1])


def _wholes(name: str, x: torch.Tensor, weight: torch.Tensor) -> Iterator[Place]:
    for order, turned in _turns(weight):
        if torch.equal(x.reshape(turned.shape), turned.to(x.dtype)):
            yield Place(name, tuple(turned.shape), order)


def _parts(name: str, x: torch.Tensor, weight: torch.Tensor) -> Iterator[Place]:
    for order, turned in _turns(weight) if x.dim() == weight.dim() and _same_kind(x, weight) else ():
        longer = [dim for dim in range(x.dim()) if x.shape[dim] != turned.shape[dim]]
        if len(longer) != 1 or (length := turned.shape[dim := longer[0]]) > x.shape[dim]:
            continue
        turned = turned.to(x.dtype)
        heads = (x == turned.narrow(dim, 0, 1)).movedim(dim, 0).reshape(x.shape[dim], -1).all(1)
        free = 0
        for start in heads[: x.shape[dim] - length + 1].nonzero().flatten().tolist():
            if start >= free and torch.equal(x.narrow(dim, start, length), turned):
                free = start + length
                yield Place(name, tuple(turned.shape), order, (dim, start, length))


def _same_kind(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether `x` could hold the weight: it has the weight's type, or only another precision."""
    return x.dtype == weight.dtype or (is_castable(x) and is_castable(weight))


def _turns(weight: torch.Tensor) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    dims = range(weight.dim())
    orders: Sequence[tuple[int, ...]] = list(permutations(dims)) if len(dims) <= MAX_PERMUTED_DIMS else [tuple(dims)]
    return ((order, weight.permute(order)) for order in orders)


def _first(x: torch.Tensor, dtype: torch.dtype | None = None) -> complex:
    return computable(x[(0,) * x.dim()].to(dtype or x.dtype)).item()
