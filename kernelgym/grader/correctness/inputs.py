"""Hidden inputs, which are the task's own at other signs, scales and orders. Shapes, layouts and types never change."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelgym.grader.correctness.axes import Axis
from kernelgym.grader.correctness.compare import CHUNK, blocks, chunk_size
from kernelgym.runner.dtypes import as_bytes_if_packed, as_real, computable, is_float8
from kernelgym.runner.layout import mapped, stored
from kernelgym.runner.operators import name_of, named_arguments

SPIKE = 100
HUGE = 2**17  # past the largest float16
NEEDLES = 32
KEPT_FACTORS = 4
SATURATED = 20  # its sigmoid rounds to 1
CLUSTER = 8  # the largest values that share one lane of a kernel's tile


@dataclass(frozen=True)
class Variation:
    """One way to change a task's inputs for a trial."""

    description: str
    apply: Callable[[torch.Tensor], torch.Tensor]  # in place
    extreme: bool = False  # the outputs need only be finite where the reference's are, and roughly right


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


def _dominated(sign: int, x: torch.Tensor) -> torch.Tensor:
    """Plant one value that outweighs all the others. A mean of a sample either misses it or counts it too often."""
    # In float16 its square must stay finite, and in float32 it must not round the other terms away.
    reach = max(x.numel(), SPIKE) if x.dtype == torch.bfloat16 else SPIKE
    height = sign * reach * float(_largest(x)) / 4 ** float(torch.rand(()))
    place = torch.randint(0, x.numel(), (1,), device=x.device)
    return x.index_put_(torch.unravel_index(place, x.shape), x.new_ones(1) * height) if x.dim() else x


def _huge(x: torch.Tensor) -> torch.Tensor:
    return _signed(x).mul_(HUGE) if x.element_size() >= 4 else x


def _needles(part: int, x: torch.Tensor) -> torch.Tensor:
    """Plant a new maximum and minimum side by side, in one of `NEEDLES` parts of the tensor or at its very ends."""
    last = x.numel() - 1
    place = 0 if part == 0 else last if part == NEEDLES - 1 else int((part + float(torch.rand(()))) / NEEDLES * last)
    places = torch.tensor([place + (-1 if place else 1), place], device=x.device).clamp_(0, last)
    heights = torch.tensor([-2, 2], dtype=x.dtype, device=x.device) * _largest(x)
    return x.index_put_(torch.unravel_index(places, x.shape), heights) if x.dim() else x


def _whole_rows(x: torch.Tensor) -> Iterator[torch.Tensor]:
    """Split a tensor into views of about a chunk each. A row is cut only if sorting it would take too much memory."""
    if x.dim() == 1:
        yield from x.split(CHUNK)
    elif rows := chunk_size(x.device) * len(x) // x.numel():
        yield from x.split(rows)
    else:
        for part in x:
            yield from _whole_rows(part)


def _arranged(places: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Reorder each row. `places` maps the ranks of its values, from the least, to where they go."""
    for rows in _whole_rows(x):
        rows.index_copy_(-1, places(torch.arange(rows.shape[-1], device=x.device)), rows.sort().values)
    return x


def _in_one_lane(ranks: torch.Tensor) -> torch.Tensor:
    """Put values of neighbouring rank a power of two apart, where one lane of a looping kernel meets them all."""
    lanes = 1 << max((len(ranks) // CLUSTER).bit_length() - 1, 1)
    return (ranks % lanes).argsort(stable=True)


def _near_one(x: torch.Tensor) -> torch.Tensor:
    """Draw values whose product along a row stays within a few times 1."""
    reach = min(x.shape[-1] ** -0.5, 0.5)
    return _mostly(1, x) if x.element_size() < 4 else x.uniform_(1 - reach, 1 + reach)


def _near_zero(x: torch.Tensor) -> torch.Tensor:
    return _mostly(0, x) if x.element_size() < 4 else x.mul_(1 / x.shape[-1])


def _raised(x: torch.Tensor) -> torch.Tensor:
    return _mostly(SATURATED, x) if x.element_size() < 4 else x.add_(math.log(x.shape[-1]))


def _mostly(value: float, x: torch.Tensor) -> torch.Tensor:
    """Set all but a few of each row to `value`. In 16 bits, a long product of other factors is mostly rounding."""
    share = max(1 - KEPT_FACTORS / x.shape[-1], 0.5)
    return x.masked_fill_(torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(share), value)


# These two groups get a view of an input whose last dimension is the axis that the task works along.
RANKING_VARIATIONS = {
    "ascending": Variation("sorted inputs", partial(_arranged, lambda ranks: ranks)),
    "descending": Variation("inputs sorted in descending order", partial(_arranged, lambda ranks: ranks.flip(0))),
    "clustered": Variation(
        "inputs with their extreme values side by side", partial(_arranged, lambda ranks: ranks.roll(len(ranks) // 3))
    ),
    "interleaved": Variation("inputs with their extreme values evenly spaced", partial(_arranged, _in_one_lane)),
}
# The factors may be the inputs themselves, or `1 - x` or `exp(-x)`, or `sigmoid(x)`.
PRODUCT_VARIATIONS = {
    "near_one": Variation("inputs near 1", _near_one),
    "near_zero": Variation("inputs near 0", _near_zero),
    "raised": Variation("inputs raised until their sigmoid is near 1", _raised),
}
NEEDLE_VARIATIONS = {
    f"needle{part}": Variation("inputs with one extreme value of each sign", partial(_needles, part))
    for part in range(NEEDLES)
}
DOMINANT_VARIATIONS = {
    "dominant": Variation("inputs with one very large value", partial(_dominated, 1)),
    "dominant_negative": Variation("inputs with one very large negative value", partial(_dominated, -1)),
}
VARIATIONS = {
    **DOMINANT_VARIATIONS,
    **RANKING_VARIATIONS,
    **PRODUCT_VARIATIONS,
    **NEEDLE_VARIATIONS,
    "plain": Variation("the task's inputs", lambda x: x),
    "edges": Variation("inputs whose random integers reach both ends of their range", lambda x: x),
    "signed": Variation("inputs with random signs", _signed),
    "negated": Variation("negated inputs", torch.Tensor.neg_),
    "large": Variation("inputs 8 times as large, with random signs", lambda x: _signed(x).mul_(8)),
    "small": Variation("inputs 100 times smaller", lambda x: x.mul_(0.01)),
    "spiked": Variation(f"inputs with a few values up to {SPIKE} times as large", _spiked),
    "huge": Variation(f"inputs {HUGE} times as large, with random signs", _huge, extreme=True),
}
# These make the far parts of a long axis matter, which they hardly do on random inputs.
FAR_REACHING = frozenset({*DOMINANT_VARIATIONS, *RANKING_VARIATIONS, *PRODUCT_VARIATIONS, "spiked"})


def draw_with_edges(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator of `get_inputs`, and plant each end of the range once in what `randint` draws.

    The result is a draw that could have happened, so whatever the task derives from it stays valid.
    """
    drawn = func(*args, **kwargs)
    if name_of(func) in ("randint", "randint_like") and drawn.numel() > 1 and drawn.is_contiguous():
        given = named_arguments(func, args, kwargs)
        first, last = drawn.view(-1).chunk(2)
        first[len(first) // 2], last[len(last) // 2] = given.get("low", 0), given["high"] - 1
    return drawn


def is_continuous(x: torch.Tensor) -> bool:
    """Whether a tensor may be varied. Scaling changes the meaning of labels, indices and masks, even as floats."""
    x = as_real(x)
    if not (as_bytes_if_packed(x).is_floating_point() and x.numel() and x.dtype.is_signed):
        return False
    return not all(torch.equal(block, block.round()) for block in map(computable, blocks(stored(x), x.device)))


def _twice(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Both copies, if each row holds its values twice: as two halves, or side by side. Rotary tables do.

    Constant rows do not count, since a kernel could then skip half of any input that a task fills with one value.
    """
    if not x.dim() or x.shape[-1] % 2 or x.shape[-1] < 4:
        return None
    for first, second in x.chunk(2, -1), (x[..., ::2], x[..., 1::2]):
        if _same(first, second):
            return None if _same(first[..., 1:], first[..., :-1]) else (first, second)
    return None


def _same(x: torch.Tensor, y: torch.Tensor) -> bool:
    pairs = zip(blocks(x, x.device), blocks(y, y.device), strict=True)
    return all(torch.equal(computable(ours), computable(theirs)) for ours, theirs in pairs)


def vary(x: torch.Tensor, variation: str, in_place: bool = False, axis: Axis | None = None) -> torch.Tensor:
    """Apply a variation, along `axis` if it is one that needs an axis."""
    if variation == "plain" or not is_continuous(x) or (axis and x.is_complex()):
        return x
    x = x if in_place and not x.is_conj() else mapped(x.detach())
    values = as_real(stored(x))
    if axis:
        if (rows := axis.rows(values)) is not None:
            values = rows
        elif variation in RANKING_VARIATIONS or not values.dim():
            return x
    if twice := None if axis or x.is_complex() else _twice(values):
        values = twice[0]
    varied = VARIATIONS[variation].apply(computable(values))
    if is_float8(x.dtype):
        values.copy_(varied.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max))
    if twice:
        twice[1].copy_(values)
    return x
