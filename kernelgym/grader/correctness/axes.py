"""Finds the axes along which a task ranks or multiplies its values. Random inputs test such a task poorly.

A random row spreads its largest values evenly, and its product soon vanishes, so a kernel could skip much of it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgym.runner.operators import name_of, named_arguments

_RANKS = {"topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "cummax", "cummin"}
_PRODUCTS = {"prod", "cumprod"}
_ORDERED = re.compile(r"_?(log)?cum(sum|prod|max|min).*|slice|narrow|split.*|unbind|unfold|roll|flip")
_RECURRENT = re.compile(r".*(rnn|lstm|gru)(?!.*cell).*")
MIN_STEPS = 16  # in a loop that counts as a recurrence


@dataclass(frozen=True)
class Axis:
    """A dimension that an operator works along."""

    length: int
    place: int  # counted from the last dimension, which is -1

    def rows(self, x: torch.Tensor) -> torch.Tensor | None:
        """A view of `x` that has this axis last, or None if `x` has no such axis."""
        if fitting := [dim for dim in range(-x.dim(), 0) if x.shape[dim] == self.length]:
            return x.movedim(self.place if self.place in fitting else fitting[-1], -1)
        flattens = any(x.shape[dim:].numel() == self.length for dim in range(x.dim()))
        return x.view(-1, self.length) if flattens and x.is_contiguous() else None


class AxisFinder:
    """Runs operators for an `OperatorWatch`, and notes the axes that they work along."""

    def __init__(self) -> None:
        self._axes: dict[str, list[Axis]] = {}
        self._calls = Counter[str]()

    def __call__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func).rstrip("_")
        result = func(*args, **kwargs)
        self._calls[name] += 1
        if name in {*_RANKS, *_PRODUCTS, "cumsum", "select", "unbind"} and args[0].dim():
            self._axes.setdefault(name, []).append(_axis(func, args, kwargs))
        return result

    @property
    def ranked(self) -> Axis | None:
        """The longest axis along which values are ranked."""
        return _longest([axis for name in sorted(_RANKS) for axis in self._axes.get(name, ())])

    @property
    def multiplied(self) -> Axis | None:
        """The longest axis along which values are multiplied: by an operator, as a sum of logarithms, or in a loop."""
        names = (*sorted(_PRODUCTS), *(["cumsum"] if self._calls["exp"] else []))
        axes = [axis for name in names for axis in self._axes.get(name, ())]
        steps = Counter(self._axes.get("select", ()))
        loops = [*self._axes.get("unbind", ()), *(axis for axis, count in steps.items() if count >= axis.length - 1)]
        products = self._calls["mul"] + self._calls["addcmul"]
        return _longest(axes + [axis for axis in loops if MIN_STEPS <= axis.length <= products + 1])


def ordered_lengths(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> list[int]:
    """The lengths of the axes along which an operator depends on position, as a scan or a step of a loop does."""
    name = name_of(func).rstrip("_")
    if not (args and isinstance(x := args[0], torch.Tensor) and x.dim()):
        return []
    if _RECURRENT.fullmatch(name):
        return list(x.shape[:2])
    if not (name == "select" or _ORDERED.fullmatch(name)) or (name == "slice" and result.shape == x.shape):
        return []
    for parameter, dims in named_arguments(func, args, kwargs).items():
        if parameter in ("dim", "dims", "dimension"):
            return [x.shape[dim] for dim in ([dims] if isinstance(dims, int) else dims or ())]
    return []


def attended_lengths(func: Any, args: Sequence[Any]) -> list[int]:
    """The number of keys, if this operator may be attention or the softmax over its scores."""
    name = name_of(func) if func.namespace == "aten" else ""
    if "scaled_dot_product" in name:
        return [args[1].shape[-2]]
    square = name.endswith("softmax") and (x := args[0]).dim() > 2 and x.shape[-1] == x.shape[-2]
    return [x.shape[-1]] if square else []


def _axis(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Axis:
    x, given = args[0], named_arguments(func, args, kwargs)
    if "dim" in given:
        return Axis(x.shape[given["dim"]], given["dim"] % x.dim() - x.dim())
    return Axis(x.numel(), -1)


def _longest(axes: list[Axis]) -> Axis | None:
    return max((axis for axis in axes if axis.length > 1), key=lambda axis: axis.length, default=None)
