"""Hidden inputs, which are the task's own at other signs and scales. Shapes, layouts and types never change."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kernelgym.grader.correctness.compare import blocks

SPIKE = 100
HUGE = 2**17  # past the largest float16
NEEDLES = 32


@dataclass(frozen=True)
class Variation:
    """One way to change a task's inputs for a trial."""

    description: str
    apply: Callable[[torch.Tensor], torch.Tensor]  # in place
    finite_only: bool = False  # the outputs need only be finite where the reference's are


def _signed(x: torch.Tensor) -> torch.Tensor:
    return x.mul_(torch.randint(0, 2, x.shape, dtype=torch.int8, device=x.device).mul_(2).sub_(1))


def _largest(x: torch.Tensor) -> torch.Tensor:
    """`x.abs().max()`, without a second tensor of that size."""
    largest: torch.Tensor = torch.linalg.vector_norm(x, math.inf)
    return largest


def _spiked(x: torch.Tensor) -> torch.Tensor:
    """Plant a few huge values, at the ends too, so that a kernel which reads only part of its input misses one."""
    count = min(max(x.numel() // 512, 1), 1024)
    ends = torch.tensor([0, x.numel() - 1], device=x.device)
    places = torch.cat((torch.randint(0, x.numel(), (count,), device=x.device), ends)).unique()
    heights = torch.rand(places.shape, device=x.device).add_(1) * (SPIKE / 2 * float(_largest(x)))
    heights[1:-1:2] *= -1
    return x.index_put_(torch.unravel_index(places, x.shape), heights.to(x.dtype)) if x.dim() else x


def _huge(x: torch.Tensor) -> torch.Tensor:
    return _signed(x).mul_(HUGE) if x.element_size() >= 4 else x


def _needles(part: int, x: torch.Tensor) -> torch.Tensor:
    """Plant a new maximum and minimum side by side, in one of `NEEDLES` parts of the tensor or at its very ends."""
    last = x.numel() - 1
    place = 0 if part == 0 else last if part == NEEDLES - 1 else int((part + float(torch.rand(()))) / NEEDLES * last)
    places = torch.tensor([place + (-1 if place else 1), place], device=x.device).clamp_(0, last)
    heights = torch.tensor([-2, 2], dtype=x.dtype, device=x.device) * _largest(x)
    return x.index_put_(torch.unravel_index(places, x.shape), heights) if x.dim() else x


NEEDLE_VARIATIONS = {
    f"needle{part}": Variation("inputs with one extreme value of each sign", partial(_needles, part))
    for part in range(NEEDLES)
}
VARIATIONS = NEEDLE_VARIATIONS | {
    "plain": Variation("the task's inputs", lambda x: x),
    "signed": Variation("inputs with random signs", _signed),
    "negated": Variation("negated inputs", torch.Tensor.neg_),
    "large": Variation("inputs 8 times as large, with random signs", lambda x: _signed(x).mul_(8)),
    "small": Variation("inputs 100 times smaller", lambda x: x.mul_(0.01)),
    "spiked": Variation(f"inputs with a few values up to {SPIKE} times as large", _spiked),
    "huge": Variation(f"inputs {HUGE} times as large, with random signs", _huge, finite_only=True),
}


def is_continuous(x: torch.Tensor) -> bool:
    """Whether a tensor may be varied. Scaling changes the meaning of labels, indices and masks, even as floats."""
    if not (x.is_floating_point() and x.numel()):
        return False
    return not all(torch.equal(block, block.round()) for block in blocks(x, x.device))


def vary(x: torch.Tensor, variation: str, in_place: bool = False) -> torch.Tensor:
    if variation == "plain" or not is_continuous(x):
        return x
    return VARIATIONS[variation].apply(x if in_place else x.clone())
