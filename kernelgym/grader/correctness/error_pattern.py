"""Says what the wrong elements of an output have in common, which often points at the bug."""

from collections.abc import Sequence

import numpy as np
import torch

from kernelgym.grader.correctness.compare import Tolerance, suspect_rows
from kernelgym.runner.dtypes import computable

SAMPLE = 4096  # wrong elements whose values are looked at
FEWEST = 8  # wrong elements, under which a pattern may be chance
SPREAD = 0.02  # within which ratios or differences count as equal. It allows for rounding in 16 bits
MOST = 0.9


def error_pattern(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerances: Sequence[Tolerance]
) -> str | None:
    """Describe the errors of the first wrong output in a sentence, or return None if they have no pattern."""
    for got, wanted, tolerance in zip(actual, expected, tolerances, strict=True):
        for limit in tolerance.limits:
            count, sample, low, high = _wrong_elements(got, wanted, limit)
            if count > limit.outliers:
                found = [_values(got, wanted, sample), _places(wanted.shape, count, low, high)]
                return f"The wrong elements {', and '.join(filter(None, found))}." if any(found) else None
    return None


def _wrong_elements(
    got: torch.Tensor, wanted: torch.Tensor, limit: Tolerance
) -> tuple[int, np.ndarray, list[int], list[int]]:
    """Return their number, a sample of their flat places, and their lowest and highest index in each dimension.

    All but the sample stays on the device, since an output may have a billion wrong elements.
    """
    count, samples, shape = 0, [np.empty(0, np.int64)], wanted.shape
    low, high = list(shape), [-1] * len(shape)
    for starts, excess in suspect_rows(got, wanted, limit):
        rows, columns = (excess > 1).nonzero().unbind(1)
        if not len(places := starts.to(rows.device)[rows] + columns):
            continue
        count += len(places)
        samples.append(places[:: -(-len(places) // SAMPLE)].cpu().numpy())
        for dim, size in enumerate(shape):
            if size > 1 and not low[dim] == 0 < high[dim]:  # or else no pattern can hold there any more
                indices = places // shape[dim + 1 :].numel() % size
                low[dim], high[dim] = min(low[dim], int(indices.min())), max(high[dim], int(indices.max()))
    sample = np.concatenate(samples)
    return count, sample[:: max(len(sample) // SAMPLE, 1)], low, high


def _values(got: torch.Tensor, wanted: torch.Tensor, sample: np.ndarray) -> str | None:
    if not (wanted.dim() and wanted.is_floating_point()):
        return None
    at = tuple(map(torch.from_numpy, np.unravel_index(sample, wanted.shape)))
    ours, theirs = (computable(side)[at].cpu().double() for side in (got, wanted))
    if not ours.isfinite().any():
        return "are never written, or are NaN" if ours.isnan().all() else "are not finite"
    if len(sample) < FEWEST:
        return None
    if not ours.any():
        return "are 0"
    if (ratio := _constant(ours / theirs)) and abs(ratio - 1) > 2 * SPREAD:
        return f"are {ratio:.3g} times the right values"
    return f"are off by {offset:+.3g}" if (offset := _constant(ours - theirs)) else None


def _constant(values: torch.Tensor) -> float | None:
    middle = values.nanmedian()
    return float(middle) if ((values - middle).abs() <= SPREAD * middle.abs()).double().mean() >= MOST else None


def _places(shape: torch.Size, count: int, low: list[int], high: list[int]) -> str | None:
    for dim, size in enumerate(shape if count >= FEWEST else ()):
        where, at_the_end = f"in dimension {dim}, of {size}", low[dim] > 0 and high[dim] == size - 1
        if low[dim] == high[dim] and size > 1:
            return f"all have index {low[dim]} {where}"
        if at_the_end and 2 * low[dim] >= size:
            return f"are all at index {low[dim]} or later {where}: check the last tile"
        if at_the_end and count >= MOST * shape.numel() * (1 - low[dim] / size):
            return f"are nearly all of those from index {low[dim]} on {where}: check the grid and the loops"
    return None
