"""Finds the tensors in a model's arguments and results: in sequences, dicts, dataclasses and namespaces.

A solution's result is read after the clock has stopped, so nothing here that reads one runs any of its methods.
"""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

from kernelgym.devices.arena import TensorSpec
from kernelgym.runner.dispatch import tree_map_only
from kernelgym.runner.dtypes import as_bytes_if_packed
from kernelgym.runner.task_module import PREFIX, SOLUTION_MODULE

# A value that holds no others, after the keys that lead to it. Places in a sequence are told by the leaves' order.
Leaf = tuple[str, object]
# These start the keys of what is compared beside a model's result. The result's own keys start with a bracket.
STATE_KEY, BUFFER_KEY = "input ", "the buffer "
INPUT_GRADIENT_KEY, PARAMETER_GRADIENT_KEY = "the gradient of input ", "the gradient of the parameter "
GRADIENT_KEYS = INPUT_GRADIENT_KEY, PARAMETER_GRADIENT_KEY


class Outputs(list[torch.Tensor]):
    """The tensors of a model's result, with the keys or field names under which each was found."""

    def __init__(self, tensors: Iterable[torch.Tensor], keys: Iterable[str]) -> None:
        super().__init__(tensors)
        self.keys = tuple(keys)

    @staticmethod
    def of(found: list[Leaf]) -> "Outputs":
        present = [(key, value) for key, value in found if value is not None]
        return Outputs((_as_tensor(value) for _, value in present), (key for key, _ in present))

    @property
    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(TensorSpec.of, self, self.keys))

    @property
    def dry_specs(self) -> tuple[TensorSpec, ...]:
        """The specs that a dry run can compare. Without values, it cannot tell which weight is which."""
        return tuple(spec for spec in self.specs if not spec.key.startswith((PARAMETER_GRADIENT_KEY, BUFFER_KEY)))

    @property
    def returned(self) -> list[torch.Tensor]:
        """The tensors that are no gradients or statistics."""
        return [x for x, key in zip(self, self.keys, strict=True) if not key.startswith((*GRADIENT_KEYS, BUFFER_KEY))]


def leaves(value: object) -> list[Leaf]:
    """List what a structure holds, in an order that does not depend on the order of any dict's keys."""
    return list(_leaves(value, "", ()))


def tensors_of(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Copy a task's structure, with `function` applied to each of its tensors."""
    copies: dict[int, Any] = {}

    def visit(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return function(part)
        if id(part) not in copies and (members := _members(part)) and tensors_of(part):
            copies[id(part)] = new = copy.copy(part)
            assign = type(new).__setitem__ if isinstance(new, dict) else object.__setattr__
            for key, member in members:
                assign(new, key, tree_map_only(object, visit, member))
        return copies.get(id(part), part)

    return tree_map_only(object, visit, value)


def _leaves(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[Leaf]:
    if id(value) in parents:
        return
    kind, parents = type(value), (*parents, id(value))
    if issubclass(kind, tuple | list):
        for part in tuple.__iter__(value) if issubclass(kind, tuple) else list.__iter__(value):
            yield from _leaves(part, path, parents)
    elif (members := _members(value)) is not None:
        for key, member in sorted(((_spelled(key), member) for key, member in members), key=lambda pair: pair[0]):
            yield from _leaves(member, f"{path}[{key}]", parents)
    else:
        yield path, value


def _members(value: Any) -> list[tuple[Any, Any]] | None:
    """A dict's items or a record's fields, or None for any other value."""
    if issubclass(type(value), dict):
        return list(dict.items(value))
    return _fields(value) if _is_record(type(value)) else None


def _is_record(kind: type) -> bool:
    """Whether a class is a dataclass, a namespace, or a plain class of the task's or the solution's own."""
    if issubclass(kind, torch.Tensor | torch.nn.Module) or kind is object:
        return False
    bodies = _class_bodies(kind)[:-1]
    modules = (body.get("__module__") for body in bodies)
    return (
        issubclass(kind, SimpleNamespace | Namespace)
        or any("__dataclass_fields__" in body for body in bodies)
        or all(type(module) is str and (module == SOLUTION_MODULE or module.startswith(PREFIX)) for module in modules)
    )


def _fields(value: object) -> list[tuple[Any, Any]]:
    """An object's attributes, from its dict and its slots. Properties are left out, since they are code."""
    fields, attributes = [], {}
    for body in _class_bodies(type(value)):
        for name, slot in body.items():
            if type(slot) in (GetSetDescriptorType, MemberDescriptorType) and slot.__name__ == "__dict__":
                attributes = slot.__get__(value)
            elif type(slot) is MemberDescriptorType:
                with suppress(AttributeError):  # it was never set
                    fields.append((name, slot.__get__(value)))
    return [*fields, *dict.items(attributes)]


def _class_bodies(kind: type) -> list[Mapping[str, Any]]:
    return [vars(type)["__dict__"].__get__(base) for base in vars(type)["__mro__"].__get__(kind)]


def _spelled(key: Any) -> str:
    """A key as text that is the same in every process."""
    kind = type(key)
    for base in str, int, float:
        if issubclass(kind, base):
            return base.__repr__(key)
    if issubclass(kind, tuple):
        return f"({', '.join(map(_spelled, tuple.__iter__(key)))})"
    if issubclass(kind, Enum):
        return _spelled(dict(_fields(key)).get("_name_"))
    return str(key) if key is None or kind is torch.dtype else "..."


def _as_tensor(value: Any) -> torch.Tensor:
    kind = type(value)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        return as_bytes_if_packed(torch.Tensor.detach(value))
    if kind is bool or kind is int or kind is float:
        return torch.tensor(value, dtype=torch.float32 if kind is float else torch.int64)
    if kind is str or kind is torch.dtype or issubclass(kind, Enum):
        return torch.tensor(list(_spelled(value).encode()), dtype=torch.uint8)
    # A tensor subclass could put its work off until something reads it.
    raise TypeError(f"forward must return plain tensors, but it returned a {kind.__name__}")
