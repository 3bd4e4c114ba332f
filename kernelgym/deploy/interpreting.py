"""Runs an applied Triton kernel on CPU tensors, through the simulator's interpreter. It is only for checking."""

from types import ModuleType
from typing import Any

import torch
from torch import nn

from kernelgym.backends.triton.standalone import interpret_launches
from kernelgym.deploy.runtime.signature import flatten
from kernelgym.devices.cuda_shim import CudaShim
from kernelgym.runner.dispatch import gradients

_CPU = torch.device("cpu")


def interpret_kernels(module: ModuleType) -> None:
    for value in vars(module).values():
        interpret_launches(value)


class Interpreted(nn.Module):
    """A solution whose tensors say that they are on a GPU, in both passes, as they did when it was graded."""

    def __init__(self, solution: nn.Module) -> None:
        super().__init__()
        self.solution = solution

    def forward(self, *inputs: torch.Tensor) -> Any:
        tensors = [*inputs, *self.solution.parameters()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _BothPasses.apply(self.solution, len(inputs), *tensors)  # type: ignore[no-untyped-call]
        with CudaShim(_CPU):
            return self.solution(*inputs)


class _BothPasses(torch.autograd.Function):
    """Keeps the solution's graph apart from the model's, whose backward pass would run outside the shim."""

    @staticmethod
    def forward(ctx: Any, solution: nn.Module, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors[:count]]
        with torch.enable_grad(), CudaShim(_CPU):
            ctx.outputs, ctx.leaves = flatten(solution(*inputs)), [*inputs, *tensors[count:]]
        return tuple(output.detach() for output in ctx.outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = [pair for pair in zip(ctx.outputs, upstream, strict=True) if pair[0].requires_grad]
        with CudaShim(_CPU):
            found = iter(gradients(pairs, [leaf for leaf in ctx.leaves if leaf.requires_grad]))
        return None, None, *(next(found) if leaf.requires_grad else None for leaf in ctx.leaves)
