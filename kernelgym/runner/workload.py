"""How a task's model is built and called. The referee and the runners share this, so both sides run alike."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgym.devices.base import Device, precision
from kernelgym.runner.dtypes import cast_weights, is_castable
from kernelgym.runner.structures import Outputs, leaves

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
    """A forward pass at one set of sizes. Every call of a reference or a solution goes through `call`."""

    args: list[Any]  # of the model's constructor
    kwargs: dict[str, Any]
    tf32: bool
    dtype: torch.dtype | None
    constants: Constants = field(default_factory=dict)
    defaults: Defaults = Defaults()

    def construct(self, model_class: Any) -> Any:
        return model_class(*self.args, **self.kwargs)

    def cast(self, model: Any) -> None:
        """Cast the weights to the workload's type, if it has one, with tensors that are kept as plain attributes."""
        for module in cast_weights(model, self.dtype).modules() if self.dtype else ():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and is_castable(value):
                    vars(module)[name] = value.to(self.dtype)

    @contextmanager
    def conditions(self, device: Device, seed: int) -> Iterator[None]:
        """A context for calls. It is entered apart from `call`, so that setting it up is not timed."""
        with device.seeded(seed), precision(self.tf32), torch.no_grad(), self.defaults.applied(device), device.active():
            yield

    def call(self, model: Any, inputs: list[Any]) -> object:
        return model(*inputs)

    def outputs(self, result: object) -> Outputs:
        """The tensors to compare, from what `call` returned."""
        return Outputs.of(leaves(result))


def is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(type(item) is int for item in value))
