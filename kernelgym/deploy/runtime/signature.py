"""A signature: the calls of a module or a function that a captured task stands for.

A *pattern* describes one argument or result in JSON. It is a constant, or a dict with one of the keys `tensor` (a place
among the task's inputs or outputs), `dtype`, `tuple`, `list`, `dict` or `attributes`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Size = int | str  # a number, or an axis's name
_ABSENT = object()


@dataclass(frozen=True)
class Input:
    """The type, shape and layout of one of a task's inputs."""

    name: str
    dtype: str
    shape: Sequence[Size]
    order: Sequence[int]  # its dimensions, the outermost in memory first. One that is left out is broadcast
    room: Sequence[int | None]  # for each of those, the length of the dimension that it is a slice of, if it is one
    step: int  # the stride of the innermost
    grad: bool  # its gradient was checked

    def has_strides(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        expected, stride = [0] * len(shape), self.step
        for at in range(len(self.order) - 1, -1, -1):
            expected[self.order[at]] = stride
            stride = stride * (self.room[at] or shape[self.order[at]])
        return all(shape[dim] == 1 or strides[dim] == expected[dim] for dim in range(len(shape)))


@dataclass(frozen=True)
class Output:
    """The type and shape of one of a task's outputs. Each dimension is a product of sizes. None is an unknown shape."""

    dtype: str
    shape: Sequence[Sequence[Size]] | None

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        return [math.prod(sizes[size] if isinstance(size, str) else size for size in dim) for dim in self.shape or ()]


@dataclass(frozen=True)
class Signature:
    """All that a call must have in common with the task's, for a kernel that passed the task to be right for it."""

    parameters: Sequence[str]  # the names of positional arguments
    arguments: Mapping[str, Any]  # a pattern for each
    defaults: Sequence[str]  # the arguments that may be left out
    words: Sequence[str]  # the names that the code mentions. Any other keyword argument has no effect
    inputs: Sequence[Input]
    outputs: Sequence[Output]
    result: Any  # its pattern
    workloads: Sequence[Mapping[str, int]]
    between: bool  # sizes between the workloads' were checked too
    weights: Mapping[str, str]  # their types
    training: bool | None  # the module's mode, if that makes a difference
    constructor: Sequence[int]  # its arguments
    members: Mapping[
        str, str
    ]  # by their paths in the module, a summary of each layer, weight and constant that it uses

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Signature":
        inputs, outputs = [Input(**one) for one in fields["inputs"]], [Output(**one) for one in fields["outputs"]]
        return Signature(**{**fields, "inputs": inputs, "outputs": outputs})

    def describes(self, module: torch.nn.Module) -> bool:
        """Whether a module has the layers, sizes and settings of the one that was captured."""
        return all(summary(module, path) == text for path, text in self.members.items())

    def tensors_in(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor] | None:
        """Return a call's tensors in the task's order, or None if its other arguments are not the task's."""
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        if len(args) > len(self.parameters) or any(name not in self.arguments and name in self.words for name in given):
            return None
        found: list[torch.Tensor] = []
        for name, pattern in self.arguments.items():
            if not (_matches(pattern, given[name], found) if name in given else name in self.defaults):
                return None
        return found

    def sizes_of(self, tensors: Sequence[torch.Tensor]) -> dict[str, int] | None:
        """Return the value of each axis, or None if the shapes are not the task's at any sizes."""
        sizes: dict[str, int] = {}
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if tensor.dim() != len(spec.shape):
                return None
            for wanted, length in zip(spec.shape, tensor.shape, strict=True):
                if length != (sizes.setdefault(wanted, length) if isinstance(wanted, str) else wanted):
                    return None
        return sizes

    def covers(self, sizes: Mapping[str, int]) -> bool:
        if not self.between:
            return any(all(sizes[axis] == workload[axis] for axis in sizes) for workload in self.workloads)
        return all(self.range_of(axis)[0] <= sizes[axis] <= self.range_of(axis)[1] for axis in sizes)

    def range_of(self, axis: str) -> tuple[int, int]:
        values = [workload[axis] for workload in self.workloads]
        return min(values), max(values)


def summary(module: torch.nn.Module, path: str) -> str:
    """Describe what a module holds at a path such as `norm.eps`: a weight's shape, a layer's class, or a constant."""
    value: Any = module
    for name in path.split("."):
        value = getattr(value, name, _ABSENT)
    if isinstance(value, torch.Tensor):
        return str(tuple(value.shape))
    return str(getattr(value, "__name__", type(value).__name__)) if callable(value) else repr(value)


def dtype_of(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def build(pattern: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """Make the value that a result's pattern describes."""
    match _kind(pattern):
        case "tensor":
            return tensors[pattern["tensor"]]
        case "tuple":
            return tuple(build(item, tensors) for item in pattern["tuple"])
        case "list":
            return [build(item, tensors) for item in pattern["list"]]
        case "dict":
            return {key: build(item, tensors) for key, item in pattern["dict"].items()}
        case "dtype":
            return dtype_of(pattern["dtype"])
    return pattern


def flatten(result: Any) -> list[torch.Tensor]:
    """List a result's tensors in the order of its pattern, in which a dict's keys are sorted."""
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in flatten(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def _kind(pattern: Any) -> str:
    return next(iter(pattern)) if isinstance(pattern, dict) else "constant"


def _matches(pattern: Any, value: Any, found: list[torch.Tensor]) -> bool:
    """Whether a value fits a pattern. Its tensors are added to `found`."""
    kind = _kind(pattern)
    if kind == "constant":
        return type(value) is type(pattern) and bool(value == pattern)
    inner = pattern[kind]
    if kind == "tensor":
        found.append(value)
        return isinstance(value, torch.Tensor)
    if kind == "dtype":
        return value is dtype_of(inner)
    if kind == "attributes":
        return all(_matches(item, getattr(value, name, _ABSENT), found) for name, item in inner.items())
    if kind == "dict":
        alike = isinstance(value, dict) and sorted(value) == list(inner)
        return alike and all(_matches(item, value[key], found) for key, item in inner.items())
    alike = isinstance(value, tuple | list) and len(value) == len(inner)
    return alike and all(_matches(inner[at], value[at], found) for at in range(len(inner)))
