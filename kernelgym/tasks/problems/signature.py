"""A problem's signature: its axes, inputs and outputs, as a task's source states them in the literal `PROBLEM`.

Only a task's source crosses between processes, so the grader reads all that it knows of a problem from there.
"""

import ast
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from kernelgym.tasks.problems import expressions

TABLE = "PROBLEM"
RANDOMISES = "__randomises_weights__"  # set in a task's module, by a protocol that leaves no weight constant
KEY_SEPARATOR = "::"  # between a safetensors file and a tensor's key


class Tensor(NamedTuple):
    """An input or an output."""

    dtype: str
    shape: str | None  # its axes, with commas between them. None for a Python number
    drawn: str = ""  # for an input: one of `DRAWS`, "custom", or "=" and the axis whose value it has

    @property
    def axes(self) -> list[str]:
        return (self.shape or "").replace(",", " ").split()

    def sizes(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(axis) if axis.isdigit() else axes[axis] for axis in self.axes)


class Signature(BaseModel):
    """The table `PROBLEM`. Each `var` or `const` axis is a constant of the task, and so is each input in `given`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    var: list[str] = []
    const: list[str] = []
    expr: dict[str, str] = {}
    constraints: list[str] = []
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    given: list[str] = []  # the inputs that workloads give a number or a file for. They are drawn where that is None
    renamed: dict[str, str] = {}  # the definition's own name for each name that the reference's code had taken

    def axes(self, constants: Mapping[str, Any]) -> dict[str, int]:
        """Every axis's value. Raise `ValueError` if an expression has none."""
        axes = {name: constants[name] for name in (*self.var, *self.const)}
        for name, expression in self.expr.items():
            try:
                axes[name] = expressions.size_of(expression, axes)
            except ValueError as error:
                raise ValueError(f"the axis '{name}': {error}") from None
        return axes

    def fixed_axes(self, constants: Mapping[str, Any]) -> dict[str, int]:
        """The values of the const axes, and of those that are computed from them alone."""
        axes, fixed = self.axes(constants), set(self.const)
        for name, expression in self.expr.items():
            fixed |= {name} if expressions.names_in(expression) <= fixed else set()
        return {name: size for name, size in axes.items() if name in fixed}

    def original(self, name: str) -> str:
        return self.renamed.get(name, name)

    @property
    def readable(self) -> dict[str, tuple[int, int | None]]:
        """The axes that a call's inputs show, each with an input's place, and its dimension unless it is a number."""
        found: dict[str, tuple[int, int | None]] = {}
        for place, tensor in enumerate(self.inputs.values()):
            if tensor.drawn.startswith("="):
                found.setdefault(tensor.drawn[1:], (place, None))
            if not tensor.dtype.startswith("float4"):  # some definitions count its values, and others its bytes
                found = {axis: (place, at) for at, axis in enumerate(tensor.axes) if not axis.isdigit()} | found
        return found

    @property
    def arguments(self) -> list[str]:
        """The axes that the outputs' shapes need and no input shows. A model's constructor is given their values."""
        known = self.readable
        needed = {axis for tensor in self.outputs.values() for axis in tensor.axes} - known.keys()
        for name in reversed(self.expr):
            needed |= expressions.names_in(self.expr[name]) - known.keys() if name in needed else set()
        return [axis for axis in (*self.var, *self.const) if axis in needed]


@lru_cache(maxsize=64)
def literals_of(source: str) -> Mapping[str, Any]:
    """The names that a task's top level gives literal values, with those values."""
    found = {}
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
        for statement in ast.parse(source).body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    with suppress(ValueError, TypeError):
                        found[name] = ast.literal_eval(value)
    return found


@lru_cache(maxsize=64)
def signature_of(source: str) -> Signature | None:
    """The signature in a task's source, or None if the task was not made from a problem."""
    with suppress(ValueError):
        if f"\n{TABLE} = " in source:
            return Signature.model_validate(literals_of(source).get(TABLE))
    return None
