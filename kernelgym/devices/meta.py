"""Runs code on meta tensors, which have shapes and no values, so that a task of any size takes almost no time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelgym.devices.cuda_shim import CudaShim, passes_through
from kernelgym.devices.meta_shapes import META as META
from kernelgym.devices.meta_shapes import run_on_meta
from kernelgym.devices.sim import Sim
from kernelgym.runner.dispatch import OperatorWatch, tree_map_only, without_function_modes
from kernelgym.runner.operators import name_of, tensors_in

MAX_GUESSED_ELEMENTS = 2**20
MAX_GUESSES = 500


class ValueGuesser(OperatorWatch):
    """A mode that answers as if a meta tensor held only ones, so that code which asks for values can go on."""

    def __init__(self, each_operator: Callable[[], None] = lambda: None) -> None:
        super().__init__(self._answer)
        self.guesses = 0
        self._each_operator = each_operator

    def _answer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._each_operator()
        tensors = tensors_in((args, kwargs))
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if (guess := _guess(name_of(func), args, kwargs)) is not None:
            self.guesses += 1
            if self.guesses > MAX_GUESSES:
                raise NotImplementedError("a loop waits for a value, and meta tensors have none")
            return guess
        if not all(tensor.is_meta or not tensor.dim() for tensor in tensors):  # made from NumPy, or at import
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(META), (args, kwargs))
        return run_on_meta(func, args, kwargs)


def _guess(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if name == "_local_scalar_dense":
        return torch.ones((), dtype=x.dtype, device="cpu").item()
    if name in ("equal", "allclose"):
        return True
    if name == "_to_copy" and str(kwargs.get("device")) == "cpu" and x.numel() <= MAX_GUESSED_ELEMENTS:
        return torch.ones(x.shape, dtype=kwargs.get("dtype") or x.dtype, device="cpu")
    if name == "nonzero":
        return x.new_empty((x.numel(), x.dim()), dtype=torch.int64)
    if name == "masked_select":
        return x.new_empty(x.numel())
    if name == "index" and len(args[1]) == 1 and args[1][0].dtype == torch.bool:
        return x.new_empty((args[1][0].numel(), *x.shape[args[1][0].dim() :]))
    return None


class Fused(TorchFunctionMode):
    """A mode that keeps attention and recurrent layers fused, as they are on a GPU.

    On meta tensors PyTorch splits them into many operators, and takes minutes over a recurrent layer.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) >= 3:
            query, key, value = args[:3]
            causal = (kwargs or {}).get("is_causal", len(args) > 5 and args[5])
            if query.dim() == 4 and key.shape == value.shape and query.shape[-1] == key.shape[-1]:
                return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal)[0]
        if func is torch.Tensor.numpy:
            args = (args[0].cpu(), *args[1:])
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu) and isinstance(args[3], bool):
            return _recurrent(args[0], tensors_in(args[1]), args[2], directions=1 + args[7])
        if passes_through(func, types, kwargs or {}):
            with without_function_modes():  # each of the modes below would only pass it on, and take as long as it does
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _recurrent(x: torch.Tensor, states: list[torch.Tensor], weights: list[torch.Tensor], directions: int) -> Any:
    """Imitate a recurrent layer's shapes and work, by doing the matrix products of all steps at once."""
    each, size = len(weights) // len(states[0]), states[0].shape[-1]
    for layer in range(0, len(weights), each * directions):
        halves = []
        for at in range(layer, layer + each * directions, each):
            hidden = (x @ weights[at].T)[..., :size]
            halves.append((hidden @ weights[at + 1].T)[..., :size])
        x = torch.cat(halves, -1)
    return x, *map(torch.clone, states)


@dataclass(frozen=True)
class Meta(Sim):
    """The simulated GPU with meta tensors in place of real ones, for dry runs."""

    @property
    def place(self) -> torch.device:
        return META

    @contextmanager
    def active(self) -> Iterator[None]:
        with META, CudaShim(META), Fused():
            yield
