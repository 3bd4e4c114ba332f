"""A search for an input that proves a mutant wrong. `benchmarks.mutation` gives the method.

It shares the Triton interpreter with the grader, and nothing else: its inputs, error measure and threshold are its own.
Mutants run in this process with no sandbox, so it is only for the repository's own solutions.
"""

import copy
import math
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from triton.runtime import JITFunction

from kernelgym import Task
from kernelgym.backends.base import OutOfBoundsError
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.interpreter import Interpreter
from kernelgym.backends.triton.memory import Memory

MARGIN = 10  # times the worst error of an honest computation on the same input
ILL_CONDITIONED = 0.1  # a draw that would need a higher threshold is replaced
SCALES = (1, 1, 1e-4, 1e-3, 0.03, 0.3, 3, 10, 30, 100, 1000)
OFFSETS = (0, 0, 0, 0, 1, -1, 5, -5, 30, -30)  # in units of the scale
DISTRIBUTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": torch.randn_like,
    "uniform": torch.rand_like,
    "negative": lambda x: -torch.rand_like(x),
    "log-normal": lambda x: torch.randn_like(x).exp(),
    "heavy-tailed": lambda x: torch.randn_like(x) ** 3,
    "sparse": lambda x: torch.randn_like(x) * (torch.rand_like(x) < 0.05),
    "ramp": lambda x: torch.linspace(-1, 1, x.numel()).view(x.shape) + 0.05 * torch.randn_like(x),
    "spiky": lambda x: torch.randn_like(x) * torch.where(torch.rand_like(x) < 0.01, 50, 1),
    "uneven rows": lambda x: torch.randn_like(x) * 10 ** torch.empty(*x.shape[:-1], 1).uniform_(-3, 0),
}


class DoesNotRunError(Exception):
    """The mutant is no valid program, which proves nothing about its values."""


@dataclass(frozen=True)
class Proof:
    by: str  # "value" or "bounds"
    detail: str


@dataclass(frozen=True)
class Draw:
    description: str
    inputs: list[torch.Tensor]
    weights: dict[str, torch.Tensor]
    upstream: list[torch.Tensor]  # empty if there is no backward pass
    exact: list[torch.Tensor]  # the outputs, or with a backward pass the gradients
    thresholds: list[float]


@contextmanager
def interpreting(interpreter: Interpreter) -> Iterator[None]:
    """Launches run on the CPU, and `torch.empty` gives NaN, so that no stale answer hides a missing store."""

    def run(kernel: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **kwargs: Any) -> None:
        x, y, z = (*grid, 1, 1)[:3]
        arguments, counter = kernel.signature.bind(*args, **kwargs).arguments, WorkCounter((x, y, z))
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        interpreter.run(kernel, arguments, counter, Memory(tensors, list, counter, checks_bounds=True))

    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with patch.object(JITFunction, "run", run), torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)


class Search:
    """One task's draws, shared by all of its mutants. Use it inside `interpreting`."""

    def __init__(self, task: Task, solution: str, draws: int, floor: float, seed: int, backward: bool = False) -> None:
        self._random, self._floor = random.Random(f"{seed} {task.name}"), floor
        self._backward = backward
        torch.manual_seed(self._random.getrandbits(63))
        self._task = _load(task.source)
        self._reference = self._build(self._task["Model"])
        self._honest = self._build(_load(solution)["ModelNew"])
        self.draws: list[Draw] = []
        for number in range(8 * draws):
            draw = self._draw(number)
            if max(draw.thresholds) <= ILL_CONDITIONED:
                self.draws.append(draw)
            if len(self.draws) == draws:
                return
        raise ValueError(f"The solution to {task.name} matches its reference on only {len(self.draws)} draws.")

    def prove_wrong(self, source: str) -> Proof | None:
        try:
            model = self._build(_load(source)["ModelNew"])
            for draw in self.draws:
                results = _results(model, draw.inputs, draw.weights, draw.upstream)
                for result, exact, threshold in zip(results, draw.exact, draw.thresholds, strict=True):
                    if (error := _error(result, exact)) > threshold:
                        return Proof("value", f"error {error:.1e} against {threshold:.1e} on {draw.description}")
        except OutOfBoundsError as error:
            return Proof("bounds", str(error))
        except Exception as error:
            raise DoesNotRunError(f"{type(error).__name__}: {error}") from error
        return None

    def _build(self, model: Callable[..., nn.Module]) -> nn.Module:
        return model(*self._task["get_init_inputs"]()).eval()

    def _draw(self, number: int) -> Draw:
        """The first is the task as it stands. Every other one after it has random parameters too."""
        inputs, weights, labels = self._task["get_inputs"](), self._reference.state_dict(), []
        for at, x in enumerate(inputs):
            if number and x.is_floating_point() and x.frac().any():  # whole numbers are labels
                inputs[at], label = self._redrawn(x)
                labels.append(label)
        if number % 2 and weights:
            weights = {name: _random_weight(name, weight) for name, weight in weights.items()}
            labels.append("random parameters")
        upstream = [torch.randn_like(y) for y in _outputs(self._reference, inputs)] if self._backward else []
        for at, gradient in enumerate(upstream if number else ()):
            upstream[at], label = self._redrawn(gradient)
            labels.append(f"upstream {label}")
        exact = _results(copy.deepcopy(self._reference).double(), _wide(inputs), weights, _wide(upstream))
        single = copy.deepcopy(self._reference)
        honest = [_results(model, inputs, weights, upstream) for model in (self._honest, single)]
        with _Tf32():
            honest.append(_results(single, inputs, weights, upstream))
        thresholds = [
            max(self._floor, *(MARGIN * _error(result, truth) for result in results))
            for truth, *results in zip(exact, *honest, strict=True)
        ]
        return Draw(", ".join(labels) or "the task's inputs", inputs, weights, upstream, exact, thresholds)

    def _redrawn(self, x: torch.Tensor) -> tuple[torch.Tensor, str]:
        """A tensor like `x` from another distribution, and its description."""
        name = self._random.choice(list(DISTRIBUTIONS))
        scale, offset = self._random.choice(SCALES), self._random.choice(OFFSETS)
        values = (DISTRIBUTIONS[name](x).reshape(x.shape) + offset) * scale
        return values.requires_grad_(x.requires_grad), f"({name} {offset:+}) * {scale}"


class _Tf32(TorchFunctionMode):
    """Matrix products and convolutions keep 11 significant bits of each operand."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name in ("linear", "matmul", "__matmul__", "mm", "bmm", "gru_cell") or "conv" in name or "attention" in name:
            args = [
                _cut(x) if isinstance(x, torch.Tensor) and x.dim() > 1 and x.is_floating_point() else x for x in args
            ]
        return func(*args, **(kwargs or {}))


def _cut(x: torch.Tensor) -> torch.Tensor:
    mantissa, power = torch.frexp(x.detach())
    return torch.ldexp((mantissa * 2048).trunc() / 2048, power) + (x - x.detach())  # gradients pass through


def _random_weight(name: str, weight: torch.Tensor) -> torch.Tensor:
    if not weight.is_floating_point():
        return weight
    if name.endswith("running_var"):
        return torch.empty_like(weight).uniform_(-4, 2).exp()
    return torch.randn_like(weight) * (float(weight.abs().max()) or 1)


def _wide(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x.double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in tensors]


def _outputs(model: nn.Module, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    returned = model(*(x.clone() for x in inputs))
    return list(returned) if isinstance(returned, tuple) else [returned]


def _results(
    model: nn.Module, inputs: list[torch.Tensor], weights: dict[str, torch.Tensor], upstream: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The outputs. With upstream gradients, the gradients of the parameters and of the marked or floating inputs."""
    model.load_state_dict(weights)
    if not upstream:
        return _outputs(model, inputs)
    marked = any(x.requires_grad for x in inputs)
    leaves = [x.detach().requires_grad_(x.requires_grad if marked else x.is_floating_point()) for x in inputs]
    wanted = [x for x in (*leaves, *model.parameters()) if x.requires_grad]
    with torch.enable_grad():
        return list(torch.autograd.grad(_outputs(model, leaves), wanted, [x.clone() for x in upstream]))


def _error(output: torch.Tensor, exact: torch.Tensor) -> float:
    """The worst element's, relative to its own size plus the mean size. Infinite if anything is not finite."""
    size = exact.abs() + exact.abs().mean() + torch.finfo(torch.float32).tiny
    error = float(((output.double() - exact).abs() / size).max())
    return math.inf if math.isnan(error) else error


def _load(source: str) -> dict[str, Any]:
    """From a file, since `triton.jit` reads a kernel's source back."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.py")
        path.write_text(source)
        names: dict[str, Any] = {"__name__": "module"}
        exec(compile(source, path, "exec"), names)
    return names
