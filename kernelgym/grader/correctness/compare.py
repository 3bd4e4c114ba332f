"""Compares a solution's outputs with the reference's."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from kernelgym.devices.arena import TensorSpec
from kernelgym.runner.dtypes import computable
from kernelgym.runner.structures import BUFFER_KEY, GRADIENT_KEYS, PARAMETER_GRADIENT_KEY, STATE_KEY, Outputs

# Elements compared at a time, so that a 16 GB output needs no second copy. On a CPU they should fit its cache.
CHUNK, CPU_CHUNK = 2**24, 2**17
ROW = 256  # elements that the quick pass clears, or leaves to the exact one, together
NEAR, WIDESPREAD = 0.25, 0.1  # an error of this share of the tolerance is reported, if this share of elements has one
_QUICK_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Tolerance:
    """The error that an output may have: `atol + rtol * |expected|` in each element, except for `outliers` of them."""

    atol: float = 0.0
    rtol: float = 0.0
    outliers: int = 0
    also: "Tolerance | None" = None  # a tighter one with more outliers, which the output must meet too
    refuses_zeros: bool = False  # an output of nothing but zeros is wrong, unless the expected one is so too

    @property
    def limits(self) -> tuple["Tolerance", ...]:
        return (self, *self.also.limits) if self.also else (self,)


def chunk_size(device: torch.device) -> int:
    return CPU_CHUNK if device.type == "cpu" else CHUNK


def chunks(tensor: torch.Tensor, device: torch.device) -> Iterator[torch.Tensor]:
    """Split a tensor into flat chunks on `device`, each in the widest type of its kind."""
    for chunk in tensor.reshape(-1).split(chunk_size(device)):
        wide = torch.complex128 if chunk.is_complex() else torch.float64 if chunk.is_floating_point() else torch.int64
        yield chunk.to(device, wide)


def blocks(tensor: torch.Tensor, device: torch.device) -> Iterator[torch.Tensor]:
    """Split a tensor into views of at most a chunk each, in order. Unlike `chunks`, this never copies."""
    limit = chunk_size(device)
    if tensor.numel() <= limit:
        yield tensor
    elif (each := tensor.numel() // len(tensor)) <= limit:
        yield from tensor.split(limit // each)
    else:
        for part in tensor:
            yield from blocks(part, device)


def excesses(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Iterator[torch.Tensor]:
    """Yield each element's error divided by the allowed error. NaN and infinity are right only where expected."""
    for got, wanted in zip(chunks(actual, expected.device), chunks(expected, expected.device), strict=True):
        ratio = (got - wanted).abs() / (tolerance.atol + tolerance.rtol * wanted.abs())
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        yield ratio.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def layout_mismatch(specs: Sequence[TensorSpec], expected: Sequence[TensorSpec]) -> str | None:
    keys = [spec.key for spec in expected]
    returned, due = _count_returned([spec.key for spec in specs]), _count_returned(keys)
    if due and not returned:
        return "forward returned nothing"
    if returned != due:
        return f"forward returned {returned} tensors, but the reference returns {due}"
    present = {spec.key for spec in specs}
    if lost := [key for key in keys if key.startswith((*GRADIENT_KEYS, BUFFER_KEY)) and key not in present]:
        returned_specs = ([spec for spec in side if _is_returned(spec.key)] for side in (specs, expected))
        return layout_mismatch(*returned_specs) or _describe_lost(lost)
    if len(specs) != len(expected):
        return "forward changed the structure of its inputs"
    if missing := Counter(spec.key for spec in expected) - Counter(spec.key for spec in specs):
        found = ", ".join(ascii(spec.key[:64])[1:-1] or "no key" for spec in specs[:8])
        return f"the reference returns a tensor under {next(iter(missing)) or 'no key'}, but forward's have {found}"
    for index, (got, wanted) in enumerate(zip(specs, expected, strict=True)):
        if got.key != wanted.key:
            return f"{_name(index, keys)} is not under the reference's key, {wanted.key or 'which is none'}"
        if got.shape != wanted.shape:
            return f"{_name(index, keys)} has shape {got.shape[:16]}, but the reference's has {wanted.shape}"
        if got.dtype != wanted.dtype:
            return f"{_name(index, keys)} has dtype {got.dtype[:32]}, but the reference's has {wanted.dtype}"
    return None


def value_mismatch(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerances: Sequence[Tolerance]
) -> str | None:
    """Where and by how much the first wrong output differs, or None if all are right."""
    keys = expected.keys if isinstance(expected, Outputs) else [""] * len(expected)
    for index, got, wanted, tolerance in _comparisons(actual, expected, tolerances):
        wrong, worst, place = 0, 0.0, 0
        for starts, excess in suspect_rows(got, wanted, tolerance):
            wrong += int((excess > 1).sum())
            if (largest := float(excess.max())) > worst:
                row, column = divmod(int(excess.argmax()), excess.shape[1])
                worst, place = largest, int(starts[row]) + column
        if wrong <= tolerance.outliers and _is_blank(got, wanted, tolerance):
            return f"{_name(index, keys)} is all zeros"
        if wrong > tolerance.outliers:
            at = tuple(map(int, np.unravel_index(place, wanted.shape)))
            value, truth = got[at].item(), wanted[at].item()
            hint = " (NaN also marks memory that was never written)" if value != value else ""
            name = _name(index, keys)
            extent = _extent(got, wanted, tolerance, wrong)
            return f"{name} is {extent}. {f'At {list(at)} it' if at else 'It'} is {value:.6g}, not {truth:.6g}{hint}"
    return None


def _extent(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance, wrong: int) -> str:
    """Say how many elements are wrong. An error that is everywhere may pass the tolerance in only a few."""
    total = wanted.numel()
    if 2 * wrong < total:
        tighter = Tolerance(NEAR * tolerance.atol, NEAR * tolerance.rtol)
        off = sum(int((excess > 1).sum()) for _, excess in suspect_rows(got, wanted, tighter))
        if off > max(2 * wrong, WIDESPREAD * total):
            return f"off in at least {off} of {total} elements, and beyond the tolerance in {wrong}"
    return f"wrong in {wrong} of {total} elements"


def agree(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerances: Sequence[Tolerance]) -> bool:
    """Whether all outputs are right. Unlike `value_mismatch`, this stops as soon as it knows."""
    for _, got, wanted, tolerance in _comparisons(actual, expected, tolerances):
        wrong = accumulate(int((excess > 1).sum()) for _, excess in suspect_rows(got, wanted, tolerance))
        if any(count > tolerance.outliers for count in wrong) or _is_blank(got, wanted, tolerance):
            return False
    return True


def _is_blank(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> bool:
    return tolerance.refuses_zeros and not computable(got).any() and bool(computable(wanted).any())


def _comparisons(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerances: Sequence[Tolerance]
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, Tolerance]]:
    for index, (got, wanted, tolerance) in enumerate(zip(actual, expected, tolerances, strict=True)):
        yield from ((index, got, wanted, limit) for limit in tolerance.limits)


def suspect_rows(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the start of each row that may hold a wrong element, and the `excesses` of those rows.

    `excesses` moves over 50 times an output's bytes, so a quick pass first clears the rows that are surely right.
    """
    device, done = expected.device, 0
    for sent, block in zip(blocks(actual, device), blocks(expected, device), strict=True):
        got, wanted = computable(sent.to(device)), computable(block)
        errors, limit = quick_errors(got, wanted, tolerance)
        whole = errors.numel() // ROW * ROW
        for part, width in (slice(0, whole), ROW), (slice(whole, None), errors.numel() - whole):
            if not (span := errors.view(-1)[part]).numel():
                continue
            least, most = (end.cpu().double() for end in span.view(-1, width).aminmax(dim=1))
            cleared = (most <= limit) & (least > -math.inf)  # not a NaN, nor a square that has overflowed
            if len(rows := (~cleared).nonzero().flatten()):
                got_rows, wanted_rows = (side.reshape(-1)[part].view(-1, width)[rows] for side in (got, wanted))
                (excess,) = excesses(got_rows, wanted_rows, tolerance)
                yield done + part.start + rows * width, excess.view(-1, width)
        done += wanted.numel()


def quick_errors(got: torch.Tensor, wanted: torch.Tensor, tolerance: Tolerance) -> tuple[torch.Tensor, float]:
    """Return a cheap measure of each element's error, and a limit within which the element is surely right.

    The measure is contiguous, and in the output's own type. `(got - wanted)^2 - (rtol * wanted)^2 <= atol^2` takes two
    operators, and implies the real test, which takes five. It clears errors of up to two thirds of the tolerance. Where
    the type cannot hold `atol^2`, only `atol` counts.
    """
    if wanted.dtype not in _QUICK_TYPES:
        return torch.ne(got, wanted, out=wanted.new_empty(wanted.shape, dtype=torch.bool)), 0
    errors, kind = wanted.new_empty(wanted.shape), torch.finfo(wanted.dtype)
    # Each step rounds: by a share of its result, or near zero by the spacing of subnormal numbers.
    margin, underflow = 1 - 4 * kind.eps, 2 * kind.tiny * kind.eps
    atol, rtol = margin * tolerance.atol, margin * min(tolerance.rtol, 1)
    if not 8 * underflow < atol * atol < kind.max:
        return torch.sub(got, wanted, out=errors).abs_(), min(atol, kind.max)
    torch.ops.aten.mse_loss.out(got, wanted, 0, out=errors)  # 0 is no reduction
    return errors.addcmul_(wanted, wanted, value=-rtol * rtol), atol * atol - underflow


def _describe_lost(keys: list[str]) -> str:
    others = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
    if keys[0].startswith(BUFFER_KEY):
        return f"{keys[0]}{others} is missing: the reference updates it, and no buffer here starts with its values"
    causes = "a kernel outside a torch.autograd.Function cuts the graph, or backward returned None"
    if keys[0].startswith(PARAMETER_GRADIENT_KEY):
        causes += ", or no nn.Parameter holds its values"
    return f"{keys[0]}{others} is missing: {causes}"


def _is_returned(key: str) -> bool:
    return not key.startswith((STATE_KEY, BUFFER_KEY, *GRADIENT_KEYS))


def _count_returned(keys: Sequence[str]) -> int:
    return sum(map(_is_returned, keys))


def _name(index: int, keys: Sequence[str]) -> str:
    if keys[index].startswith(STATE_KEY):
        return f"{keys[index]} (counting from 0), which the reference updates in place,"
    if not _is_returned(keys[index]):
        return keys[index]
    return "the output" if _count_returned(keys) == 1 else f"output {index}"
