"""How a task's model is built and called. The referee and the runners share this, so both sides run alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelgym.devices.base import Device, precision

# A resized task's top-level sizes, each as it was and as it is. A solution's own copies of them must follow.
Constants = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Workload:
    """A forward pass at one set of sizes. Every call of a reference or a solution goes through `call`."""

    args: list[Any]  # of the model's constructor
    kwargs: dict[str, Any]
    tf32: bool
    dtype: torch.dtype | None
    constants: Constants = field(default_factory=dict)

    def construct(self, model_class: Any) -> Any:
        return model_class(*self.args, **self.kwargs)

    def cast(self, model: Any) -> None:
        """Cast the weights to the workload's type, if it has one, with tensors that are kept as plain attributes."""
        for module in model.to(self.dtype).modules() if self.dtype else ():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    vars(module)[name] = value.to(self.dtype)

    @contextmanager
    def conditions(self, device: Device, seed: int) -> Iterator[None]:
        """A context for calls. It is entered apart from `call`, so that setting it up is not timed."""
        with device.seeded(seed), precision(self.tf32), torch.no_grad(), device.active():
            yield

    def call(self, model: Any, inputs: list[Any]) -> object:
        return model(*inputs)

    def outputs(self, result: object) -> list[torch.Tensor]:
        """The tensors to compare, from what `call` returned."""
        if type(result) in (torch.Tensor, torch.nn.Parameter):
            assert isinstance(result, torch.Tensor)
            return [result.detach()]
        if result is None:
            return []
        if type(result) in (bool, int, float):
            return [torch.tensor(result, dtype=torch.float32 if isinstance(result, float) else torch.int64)]
        # The base classes' methods, since a subclass's own would run after the clock has stopped.
        if isinstance(result, dict):
            items = sorted(dict.items(result), key=lambda item: item[0] if type(item[0]) is str else "")
            result = [value for _, value in items]
        if isinstance(result, tuple | list):
            parts = tuple.__iter__(result) if isinstance(result, tuple) else list.__iter__(result)
            return [tensor for part in parts for tensor in self.outputs(part)]
        # A tensor subclass could put its work off until something reads it.
        raise TypeError(f"forward must return plain tensors, but it returned a {type(result).__name__}")


def is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(type(item) is int for item in value))
