"""How a task's model is built and called. The referee and the runners share this, so both sides run alike."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgym.devices.base import Device, precision
from kernelgym.runner.dtypes import cast_weights, is_castable
from kernelgym.runner.structures import STATE_KEY, Leaf, Outputs, leaves, tensors_of
from kernelgym.runner.training_step import Between, Training
from kernelgym.runner.weights import WeightSpec, renew_weights

# A resized task's top-level sizes, each as it was and as it is. A solution's own copies of them must follow.
Constants = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Defaults:
    """PyTorch's defaults, as a task's module set them. They hold for the task and its solutions, and nothing else."""

    dtype: torch.dtype = torch.float32
    on_device: bool = False

    @contextmanager
    def applied(self, device: Device) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with device.place if self.on_device else nullcontext():
                yield
        finally:
            torch.set_default_dtype(before)


@dataclass(frozen=True)
class Workload:
    """A forward pass, or a training step, at one set of sizes. Every call of a model goes through `call`."""

    args: list[Any]  # of the model's constructor
    kwargs: dict[str, Any]
    tf32: bool
    dtype: torch.dtype | None
    constants: Constants = field(default_factory=dict)
    defaults: Defaults = Defaults()
    state: tuple[int, ...] = ()  # the places, among the inputs' tensors, of those that a call must update
    training: Training | None = None  # if set, the `model` of the methods below is a `TrainingStep`
    weights: tuple[WeightSpec, ...] | None = None  # if set, a model must hold just these

    def construct(self, model_class: Any) -> Any:
        model = model_class(*self.args, **self.kwargs)
        if self.weights is not None:
            renew_weights(model, self.weights)
        return model

    def cast(self, model: Any) -> None:
        """Cast the weights to the workload's type, if it has one, with tensors that are kept as plain attributes."""
        for module in cast_weights(model, self.dtype).modules() if self.dtype else ():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and is_castable(value):
                    vars(module)[name] = value.to(self.dtype)

    def set_mode(self, model: Any) -> Any:
        return model.train() if self.training and self.training.training_mode else model.eval()

    @contextmanager
    def conditions(self, device: Device, seed: int) -> Iterator[None]:
        """A context for calls. It is entered apart from `call`, so that setting it up is not timed."""
        with (
            device.seeded(seed),
            precision(self.tf32),
            self.grad_mode(),
            self.defaults.applied(device),
            device.active(),
        ):
            yield

    def grad_mode(self) -> AbstractContextManager[object]:
        return torch.enable_grad() if self.training and self.training.backward else torch.no_grad()

    def begin(self, model: Any, inputs: list[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """Do a call's untimed part. Return the inputs to call with, and the model's tensors that were written to."""
        return model.begin(inputs) if self.training else (inputs, [])

    def call(self, model: Any, inputs: list[Any], between: Between | None = None, forward_only: bool = False) -> object:
        return model(inputs, between, forward_only) if self.training else model(*inputs)

    def results(self, model: Any, returned: object, inputs: list[Any]) -> list[Leaf]:
        """What a call leaves for its caller: what it returned, and then the inputs that are state."""
        tensors = enumerate(tensors_of(inputs) if self.state else ())
        found = model.results(returned) if self.training else leaves(returned)
        return [*found, *((f"{STATE_KEY}{place}", x) for place, x in tensors if place in self.state)]

    def outputs(self, model: Any, returned: object, inputs: list[Any]) -> Outputs:
        """The tensors to compare after a call."""
        return Outputs.of(self.results(model, returned, inputs))


def is_size(value: object) -> bool:
    """Whether a top-level value is one that a resize or a workload may change."""
    return type(value) in (int, float, bool) or (
        isinstance(value, tuple | list) and all(type(item) is int for item in value)
    )
