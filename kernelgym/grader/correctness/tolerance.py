"""The `strict` tolerance: as tight as the output's scale and the reference's own error allow.

An element's error is measured against `|expected| + scale`, where the scale is the output's root mean square. The
reference's own error comes from running it again in ways that an honest kernel might: in float64, on inputs that
differ in their last bits, and with the operands of matrix products cut to TF32.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgym.grader.correctness.compare import Tolerance, chunks, excesses
from kernelgym.runner.dispatch import OperatorWatch, tree_map_only
from kernelgym.runner.dtypes import is_float8
from kernelgym.runner.operators import is_matmul, name_of

FLOOR = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MARGIN = 4  # times the reference's own error
LOOSEST = 0.1  # elements that would need more sit on a discontinuity, such as a tie in argmax, and are counted instead
LOOSEST_IN_16_BITS = 0.25  # for the task's own inputs, if its rounding is too coarse for `LOOSEST`
MAX_OUTLIER_SHARE = 0.01
COARSE_NUDGE_WEIGHT = 0.5  # a 16-bit input is nudged by a whole unit in the last place, and rounding by half at most
ROUGH, ROUGH_OUTLIER_SHARE = 0.02, 0.05  # what counts as roughly right
_TF32_DROPS = 13  # of float32's 23 bits of mantissa


def root_mean_square(tensor: torch.Tensor) -> float:
    """The root mean square of a tensor, with NaN and infinity counted as zero."""
    total = sum(
        float(chunk.abs().double().nan_to_num(0, 0, 0).square().sum()) for chunk in chunks(tensor, tensor.device)
    )
    return math.sqrt(total / max(tensor.numel(), 1))


def nudged(x: torch.Tensor) -> torch.Tensor:
    """Change `x` in its last place: by one unit in a 16-bit type, and by a few in a wider one.

    Order and ties are kept, so a selection does not change.
    """
    return x * (1 - (0.5 if x.element_size() == 2 else 2) * torch.finfo(x.dtype).eps)


def roughly(tolerance: Tolerance | None, expected: torch.Tensor, scale: float) -> Tolerance:
    """The tolerance for extreme inputs: all elements are finite, and most are near the reference's if it is stable."""
    if not (tolerance and tolerance.rtol):
        return Tolerance(atol=math.inf)
    outliers = tolerance.outliers + int(ROUGH_OUTLIER_SHARE * expected.numel())
    return Tolerance(math.inf, also=Tolerance(max(tolerance.atol, ROUGH * scale), max(tolerance.rtol, ROUGH), outliers))


@dataclass
class Deviation:
    """How far one other run of the reference falls from an output, if errors beyond `loosest` count as jumps."""

    loosest: float
    coarse: bool  # the run's inputs were nudged in 16 bits
    largest: float = 0.0
    jumps: int = 0

    def add(self, errors: torch.Tensor) -> None:
        jumps = errors > self.loosest / MARGIN
        self.jumps += int(jumps.sum())
        self.largest = max(self.largest, float(errors.masked_fill(jumps, 0).max()))


@dataclass
class ReferenceNoise:
    """How far other runs of the reference fall from one of its outputs. The tolerance is derived from this."""

    expected: torch.Tensor
    scale: float
    lenient: bool = False  # try wider limits before giving up, as for a 16-bit task on its own inputs
    _deviations: list[Deviation] = field(default_factory=list)
    _rounded_otherwise: float = 0  # the most elements of a float8 output that differed at all

    def observe(self, other: torch.Tensor, coarse: bool = False) -> None:
        if other.shape != self.expected.shape or not other.numel():
            return
        weight = COARSE_NUDGE_WEIGHT if coarse else 1
        deviations = [Deviation(loosest, coarse) for loosest in self._limits]
        for errors in self._errors(other):
            errors.mul_(weight)
            for deviation in deviations:
                deviation.add(errors)
        self._deviations += deviations
        if is_float8(self.expected.dtype):
            rounded = other if other.dtype == self.expected.dtype else other.to(self.expected.dtype)
            differing = sum(int((errors > 0).sum()) for errors in excesses(rounded, self.expected, Tolerance()))
            self._rounded_otherwise = max(self._rounded_otherwise, weight * differing)

    def tolerance(self) -> Tolerance | None:
        """Return the tolerance, or None if the reference is too ill-conditioned on these inputs to judge by."""
        options = [[d for d in self._deviations if d.loosest == loosest] for loosest in self._limits]
        if self.lenient:  # a task that quantises its input jumps at every coarse nudge, though its answer is exact
            options += [fine for option in options if (fine := [d for d in option if not d.coarse])]
        for deviations in options:
            if (jumps := max((d.jumps for d in deviations), default=0)) <= MAX_OUTLIER_SHARE * self.expected.numel():
                return self._allowing(max((d.largest for d in deviations), default=0), MARGIN * jumps)
        return None

    def _allowing(self, error: float, outliers: int) -> Tolerance:
        if not self._inexact:
            return Tolerance(outliers=outliers)
        dtype = self.expected.dtype
        relative = max(FLOOR.get(torch.float32 if is_float8(dtype) else dtype.to_real(), LOOSEST), MARGIN * error)
        tolerance = Tolerance(relative * self.scale, relative, outliers)
        if not is_float8(dtype):
            return tolerance
        # The least difference before a cast may tip an element to the next float8 value, but it tips only a few.
        step, few = _step(dtype), math.ceil(MAX_OUTLIER_SHARE * self.expected.numel())
        tipped = replace(tolerance, outliers=few + round(MARGIN * self._rounded_otherwise))
        return Tolerance(tolerance.atol + step.atol, relative + step.rtol, outliers, tipped)

    def _errors(self, other: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each element's error relative to `|expected| + scale`. In float8, one step of the type is no error."""
        measure = Tolerance(self.scale, 1) if self._inexact else Tolerance()
        errors = excesses(other, self.expected, measure)
        if not is_float8(self.expected.dtype):
            return errors
        steps = excesses(other, self.expected, _step(self.expected.dtype))
        return (error * (1 - 1 / count.clamp_(min=1)) for error, count in zip(errors, steps, strict=True))

    @property
    def _limits(self) -> tuple[float, ...]:
        return (LOOSEST, LOOSEST_IN_16_BITS) if self.lenient else (LOOSEST,)

    @property
    def _inexact(self) -> bool:
        return self.expected.is_floating_point() or self.expected.is_complex()


def _step(dtype: torch.dtype) -> Tolerance:
    """The distance from any value of a type to the next."""
    kind = torch.finfo(dtype)
    return Tolerance(kind.tiny * kind.eps, kind.eps)


def tf32_operands(truncate: bool) -> OperatorWatch:
    """A mode in which matrix products and convolutions see TF32 operands. cuBLAS rounds them; `tl.dot` truncates."""
    half_step = 0 if truncate else 1 << (_TF32_DROPS - 1)

    def cut(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != torch.float32:
            return x
        return ((x.view(torch.int32) + half_step) & (-1 << _TF32_DROPS)).view(torch.float32)

    def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_matmul(func) and not name_of(func).endswith("_"):
            args = tree_map_only(torch.Tensor, cut, args)
        return func(*args, **kwargs)

    return OperatorWatch(run)
