"""The task sets `chains`, `sized-chains` and `row-chains`, for the quickstart's tiny policy.

A chain applies a few elementwise operators in turn. A row chain starts with an operator over whole rows, which the tiny
policy cannot write. A sized chain names its sizes, and lists three workloads.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import permutations


@dataclass(frozen=True)
class Step:
    """One operator of a chain, as an expression of `x` in each language. In PyTorch it is one kernel launch."""

    name: str
    torch: str
    triton: str
    python: Callable[[float], float]
    gradient: str = "d"  # in Triton: `d` times the derivative at `x`


STEPS = (
    Step("relu", "torch.relu(x)", "tl.maximum(x, 0.0)", lambda x: max(x, 0.0), "tl.where(x > 0, d, 0.0)"),
    Step(
        "sigmoid",
        "torch.sigmoid(x)",
        "tl.sigmoid(x)",
        lambda x: 1 / (1 + math.exp(-x)),
        "d * tl.sigmoid(x) * tl.sigmoid(-x)",
    ),
    Step("abs", "torch.abs(x)", "tl.abs(x)", abs, "tl.where(x > 0, d, 0.0) - tl.where(x < 0, d, 0.0)"),
    Step("sin", "torch.sin(x)", "tl.sin(x)", math.sin, "d * tl.cos(x)"),
    Step("neg", "torch.neg(x)", "-x", lambda x: -x, "-d"),
    Step("square", "torch.square(x)", "x * x", lambda x: x * x, "2 * d * x"),
    Step("scale", "torch.mul(x, 1.5)", "x * 1.5", lambda x: x * 1.5, "d * 1.5"),
    Step("shift", "torch.sub(x, 0.25)", "x - 0.25", lambda x: x - 0.25),
)
# These need a whole row. Their Triton lines are the obvious guess, which is wrong in an elementwise kernel.
ROW_STEPS = (
    Step("cumsum", "torch.cumsum(x, 1)", "tl.cumsum(x, 0)", lambda x: x),
    Step("softmax", "torch.softmax(x, 1)", "tl.softmax(x)", lambda x: math.exp(x) / 100),
)

_TASK = """\
import torch
import torch.nn as nn
{constants}

class Model(nn.Module):
    def forward(self, x):
{body}
        return x


def get_inputs():
    return [torch.randn({shape})]


def get_init_inputs():
    return []
"""
_WORKLOADS = '\n\nWORKLOADS = [{"rows": 32}, {"rows": 5}, {"rows": 77}]\n'


@dataclass(frozen=True)
class Chain:
    """A sequence of operators, from which a task is made. Calling it applies them to one number."""

    steps: tuple[Step, ...]

    @property
    def name(self) -> str:
        return "_".join(step.name for step in self.steps)

    def task_source(self, sized: bool = False, constants: str = "") -> str:
        body = "\n".join(f"        x = {step.torch}" for step in self.steps)
        if sized:
            return _TASK.format(constants="\nrows, columns = 32, 60\n", body=body, shape="rows, columns") + _WORKLOADS
        return _TASK.format(constants=constants, body=body, shape="32, 60")

    def __call__(self, x: float) -> float:
        for step in self.steps:
            x = step.python(x)
        return x


@cache
def all_chains() -> tuple[Chain, ...]:
    """Return every chain of two to four different operators whose output depends on its input."""
    return _varying(Chain(steps) for length in (2, 3, 4) for steps in permutations(STEPS, length))


@cache
def row_chains() -> tuple[Chain, ...]:
    """Return the chains of one operator over rows and then one to three elementwise ones."""
    rests = [steps for length in (1, 2, 3) for steps in permutations(STEPS, length)]
    return _varying(Chain((first, *rest)) for first in ROW_STEPS for rest in rests)


def _varying(chains: Iterable[Chain]) -> tuple[Chain, ...]:
    return tuple(chain for chain in chains if len({chain(x) for x in (-1.7, -0.6, 0.1, 0.8, 1.9)}) > 1)
