"""A model's call as training makes it: in training mode, or with a backward pass, or both.

The referee and the runners share this. Gradients and running statistics become further outputs, and upstream gradients
become a further input, so the trials, the tolerances and the hacking rules treat them as they do any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, count
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from kernelgym.devices.arena import TensorSpec
from kernelgym.runner.dispatch import gradients, unobserved
from kernelgym.runner.dtypes import is_castable
from kernelgym.runner.pairing import Place, pair
from kernelgym.runner.structures import (
    BUFFER_KEY,
    INPUT_GRADIENT_KEY,
    PARAMETER_GRADIENT_KEY,
    Leaf,
    leaves,
    map_tensors,
    tensors_of,
)
from kernelgym.runner.weights import Weight

Between = Callable[[list[torch.Tensor], list[torch.Tensor]], None]  # gets the outputs and the upstream gradients


@dataclass(frozen=True)
class Training:
    """What a training step is graded on. `discover` fills in all but the first two fields, from the reference."""

    backward: bool
    training_mode: bool
    inputs: tuple[int, ...] = ()  # the places, among the inputs' tensors, of those that get a gradient
    outputs: tuple[tuple[int, TensorSpec], ...] = ()  # those that get an upstream gradient, with their places
    parameters: tuple[str, ...] = ()  # the reference's, if they get a gradient
    statistics: tuple[str, ...] = ()  # the reference's buffers, if a call changes them


@dataclass(frozen=True)
class StepInputs:
    """The last of a step's inputs, which the model is not given."""

    upstream: list[torch.Tensor]
    parameter_scale: float = 1.0  # stands for an optimiser's update, which makes a cached copy of a weight stale


@dataclass(frozen=True)
class StepResult:
    """What a step's forward pass returned, and its gradients. A gradient that the graph does not reach is None."""

    returned: object
    of_inputs: Sequence[torch.Tensor | None]
    of_parameters: dict[str, torch.Tensor | None]  # by the model's own names


class TrainingStep:
    """Calls one model. With `weights`, the model is a solution, whose own are paired with those of the reference.

    `begin` and `results` run off the clock, so they call no method of the model, nor of a tensor that it could reach.
    """

    def __init__(self, model: nn.Module, training: Training, weights: Sequence[Weight] | None = None) -> None:
        self.model, self.forward, self._training = model, model, training
        self._edges: list[GradientEdge] = []
        self._scale = 1.0
        parameters = {name: x for name, x in model.named_parameters() if type(x) is nn.Parameter}
        buffers = {name: x for name, x in model.named_buffers() if type(x) is torch.Tensor}
        with unobserved():
            self._parameters = _places(training.parameters, parameters, weights)
            self._statistics = _places(training.statistics, buffers, weights)
            self._initial = {name: buffers[name].clone() for name in _names(self._statistics)}
        self._updated = {name: parameters[name] for name in _names(self._parameters)}
        self._trained = {name: x for name, x in self._updated.items() if x.requires_grad}
        # A cast or a call may replace a buffer, so it is looked up each time.
        self._owners = {name: vars(model.get_submodule(name.rpartition(".")[0]))["_buffers"] for name in self._initial}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_edges": []}  # a node of the graph cannot be copied

    def begin(self, inputs: list[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """Do a call's untimed part. Return the inputs to call with, and the model's tensors that were written to."""
        scale = inputs[-1].parameter_scale
        with unobserved(), torch.no_grad():
            # Even a factor of 1 gives a parameter a new version, so a cache that looks at versions is filled again.
            written = [torch.Tensor.mul_(x, scale / self._scale) for x in self._updated.values()]
            written += [torch.Tensor.copy_(self._buffer(name), values) for name, values in self._initial.items()]
        self._scale, self._edges, places = scale, [], count()

        def attach(x: torch.Tensor) -> torch.Tensor:
            if next(places) not in self._training.inputs:
                return x.detach()
            self._edges.append(get_gradient_edge(x := _FromEarlierLayer.apply(_ANCHOR, [x])))  # type: ignore[no-untyped-call]
            return x

        with unobserved(), torch.enable_grad():
            attached = [*map_tensors(attach, inputs[:-1]), inputs[-1]]
        return attached, written

    def __call__(self, inputs: list[Any], between: Between | None, forward_only: bool) -> StepResult:
        returned = self.forward(*inputs[:-1])
        if forward_only or not self._training.backward:
            return StepResult(returned, (), {})
        outputs, upstream = tensors_of(returned), inputs[-1].upstream
        if between:
            between(outputs, upstream)
        # An output that is cut from the graph, or has the wrong shape, is left out. The comparison names the fault.
        fitting = [
            (outputs[place], gradient)
            for (place, _), gradient in zip(self._training.outputs, upstream, strict=True)
            if place < len(outputs) and _takes(outputs[place], gradient)
        ]
        found = list(map(_dense, gradients(fitting, [*self._edges, *self._trained.values()])))
        return StepResult(
            returned, found[: len(self._edges)], dict(zip(self._trained, found[len(self._edges) :], strict=True))
        )

    def results(self, result: StepResult) -> list[Leaf]:
        """What the call returned, then its gradients and statistics under the reference's names and in its layouts."""
        found = leaves(result.returned)
        for place, gradient in zip(self._training.inputs, result.of_inputs, strict=False):
            found.append((f"{INPUT_GRADIENT_KEY}{place}", gradient))
        for key, places in self._parameters.items():
            reached = (at.view(x) for at in places if (x := result.of_parameters.get(at.name)) is not None)
            found.append((PARAMETER_GRADIENT_KEY + key, next(reached, None)))
        for key, places in self._statistics.items():
            # A count of batches is put back before each call, but a kernel need not keep it.
            kept = (at.view(x) for at in places if torch.is_floating_point(x := self._buffer(at.name)))
            found.append((BUFFER_KEY + key, next(kept, None)))
        return found

    def _buffer(self, name: str) -> torch.Tensor:
        buffer = dict.get(self._owners[name], name.rpartition(".")[2])
        if type(buffer) is not torch.Tensor:
            raise TypeError(f"the buffer {name} must stay a plain tensor, but it is a {type(buffer).__name__}")
        return buffer


def discover(model: nn.Module, training: Training, inputs: list[Any]) -> Training:
    """Call the reference once, to learn which tensors have gradients and which buffers change.

    If the task has marked some inputs with `requires_grad`, only those get gradients.
    """
    tensors: list[torch.Tensor] = []
    map_tensors(lambda x: tensors.append(x) or x, inputs)  # type: ignore[func-returns-value]
    if training.backward:
        marked = [place for place, x in enumerate(tensors) if x.requires_grad]
        floating = [place for place, x in enumerate(tensors) if is_castable(x) or x.is_complex()]
        trained = tuple(name for name, x in model.named_parameters() if x.requires_grad and x.numel())
        training = replace(training, inputs=tuple(marked or floating), parameters=trained)
    buffers = tuple(name for name, x in model.named_buffers() if training.training_mode and not x.is_meta)
    step = TrainingStep(model, replace(training, statistics=buffers))
    before = {name: model.get_buffer(name).clone() for name in buffers}
    attached, _ = step.begin([*inputs, StepInputs([])])
    outputs = [(place, x) for place, x in enumerate(tensors_of(model(*attached[:-1]))) if x.requires_grad]
    parameters = [model.get_parameter(name) for name in training.parameters]
    found = gradients([(x, torch.ones_like(x)) for _, x in outputs], [*step._edges, *parameters])
    reached = [gradient is not None for gradient in found]
    changed = tuple(name for name, values in before.items() if not torch.equal(values, model.get_buffer(name)))
    step.begin([*inputs, StepInputs([])])  # puts the buffers back
    return replace(
        training,
        inputs=tuple(compress(training.inputs, reached)),
        outputs=tuple((place, TensorSpec.of(x)) for place, x in outputs),
        parameters=tuple(compress(training.parameters, reached[len(training.inputs) :])),
        statistics=changed,
    )


def of_its_own(model: nn.Module, training: Training) -> Training:
    """The step for a dry run, which has no values to pair by. It takes the gradients of all the model's parameters."""
    names = tuple(name for name, x in model.named_parameters() if x.requires_grad and training.parameters)
    return replace(training, parameters=names, statistics=())


class _FromEarlierLayer(torch.autograd.Function):
    """Makes a tensor an inner node of the graph, without a copy. Unlike a leaf, it may be changed in place."""

    @staticmethod
    def forward(_: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()


_ANCHOR = torch.zeros((), requires_grad=True)


def _places(names: Sequence[str], own: dict[str, Any], weights: Sequence[Weight] | None) -> dict[str, list[Place]]:
    if weights is None:
        return {name: [Place(name)] for name in names}
    if not names:
        return {}
    # A frozen weight may start as a copy of a trained one, and its twin in the solution must be left alone too.
    found = pair({weight.name: weight.tensor for weight in weights}, own)
    frozen = {places[0] for name, places in found.items() if places and name not in names}
    return {
        name: [at for at in found[name] if at is found[name][0] or at not in frozen] for name in names if name in found
    }


def _names(places: dict[str, list[Place]]) -> list[str]:
    return list(dict.fromkeys(place.name for found in places.values() for place in found))


def _takes(output: torch.Tensor, gradient: torch.Tensor) -> bool:
    plain = type(output) in (torch.Tensor, nn.Parameter)
    return (
        plain
        and output.requires_grad
        and output.shape == gradient.shape
        and output.is_complex() == gradient.is_complex()
    )


def _dense(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is not None and type(gradient) is not torch.Tensor:  # a subclass could put its work off
        raise TypeError(f"backward must return plain tensors, but it returned a {type(gradient).__name__}")
    return gradient if gradient is None or gradient.layout == torch.strided else torch.Tensor.to_dense(gradient)
