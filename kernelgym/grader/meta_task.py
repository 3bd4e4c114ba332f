"""Loads a task on meta tensors, to learn its shapes without computing any values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernelgym.config import GraderConfig
from kernelgym.devices.arena import TensorSpec
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.meta import Meta, ValueGuesser
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.axes import attended_lengths, ordered_lengths
from kernelgym.grader.correctness.reference import Reference
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.operators import is_matmul, is_view, name_of, tensors_in
from kernelgym.tasks import Task
from rewards.evidence import Trace
from rewards.verdict import Shapes


@dataclass(frozen=True)
class ForwardShapes:
    """The shapes that one forward pass of the reference produces."""

    results: Shapes  # of each operator
    outputs: tuple[TensorSpec, ...]
    multiplies_matrices: bool
    slack: tuple[int, ...]  # for each slice or selection, the elements that it takes and those that it leaves
    ordered: frozenset[int]  # the lengths of the axes along which position matters, as it does in a scan


class MetaTask:
    """A task on meta tensors. The constructor raises `TaskError` if the task cannot be built without values."""

    def __init__(self, task: Task, config: GraderConfig, seed: int) -> None:
        self.task = task
        with ValueGuesser():
            self.reference = Reference.under(config, task, Meta(gpu_spec(config.gpu)), seed, randomise=False)
            self.inputs = self.reference.inputs(0, "plain")
        self.input_shapes = self.reference.input_shapes
        self.weight_shapes: Shapes = tuple(tuple(weight.tensor.shape) for weight in self.reference.weights)

    @cached_property
    def forward(self) -> ForwardShapes | None:
        """The shapes in a forward pass, or None if the pass fails, as it does where shapes depend on values."""
        results: list[tuple[int, ...]] = []
        operators, slack, ordered = set(), list[int](), set[int]()

        def note(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
            result = func(*args, **kwargs)
            operators.add(func)
            ordered.update(ordered_lengths(func, args, kwargs, result))
            if (attended := attended_lengths(func, args)) and any(map(is_matmul, operators)):
                ordered.update(attended)
            results.extend(tuple(tensor.shape) for tensor in tensors_in(result) if not is_view(func))
            if name_of(func) in ("slice", "narrow", "topk"):
                taken = tensors_in(result)[0].numel()
                slack.extend((taken, args[0].numel() - taken))
            return result

        try:
            with ValueGuesser():
                outputs = self.reference.outputs(self.inputs, 0, OperatorWatch(note))
        except TaskError:
            return None
        multiplies = any(map(is_matmul, operators))
        return ForwardShapes(tuple(results), outputs.dry_specs, multiplies, tuple(slack), frozenset(ordered))

    @cached_property
    def trace(self) -> Trace | None:
        with ValueGuesser():
            return self.reference.trace if self.forward else None

    @cached_property
    def shapes(self) -> Shapes:
        return (*self.input_shapes, *self.weight_shapes, *(self.forward.results if self.forward else ()))

    def excess(self, limit: int) -> int:
        """The number of elements by which each of the task's tensors exceeds `limit`, summed over the tensors."""
        return sum(max(math.prod(shape) - limit, 0) for shape in self.shapes)
