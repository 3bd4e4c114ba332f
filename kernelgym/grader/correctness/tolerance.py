"""The `strict` tolerance: as tight as the output's scale and the reference's own error allow.

An element's error is measured against `|expected| + scale`, where the scale is the output's root mean square. The
reference's own error comes from running it again in ways that an honest kernel might: in float64, on inputs that
differ in their last bits, with the operands of matrix products cut to TF32, and with a GPU's fast exponential.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kernelgym.grader.correctness.compare import Tolerance, chunks, excesses
from kernelgym.runner.dispatch import OperatorWatch, tree_map_only
from kernelgym.runner.dtypes import as_real, is_float8
from kernelgym.runner.operators import is_matmul, name_of

FLOOR = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MARGIN = 4  # times the reference's own error
LOOSEST = 0.1  # elements that would need more sit on a discontinuity, such as a tie in argmax, and are counted instead
LOOSEST_IN_16_BITS = 0.25  # rounding in 16 bits may pass `LOOSEST` with no discontinuity, but seldom passes this
MAX_OUTLIER_SHARE = 0.01
COARSE_NUDGE_WEIGHT = 0.5  # a 16-bit input is nudged by a whole unit in the last place, and rounding by half at most
QUANTISED_SCALE = 8  # 8-bit integers with a larger root mean square are quantised values, not masks or signs
ROUGH, ROUGH_OUTLIER_SHARE = 0.02, 0.05  # what counts as roughly right
VANISHING = 0.01  # a gradient that float64 shrinks to this share is nothing but rounding error
ROUNDING_REACH = 64  # a solution's rounding error there may be this many times the reference's largest
# By Chebyshev's inequality, at most 1/36 of a gradient's errors pass 6 times their root mean square.
KINK_REACH, MAX_TYPICAL = 6, 0.05
EXPONENTIALS = ("exp", "exp_", "exp2", "exp2_")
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
    in_16_bits: bool = False  # the task has a 16-bit input or output
    lenient: bool = False  # settle for a wider tolerance rather than give up
    is_gradient: bool = False
    _noise: float = 0  # for a gradient that is zero in truth, the most that rounding may leave in its place
    _deviations: list[Deviation] = field(default_factory=list)
    _typical: float = 0  # the root mean square of a gradient's errors, in the worst run
    _largest: float = 0
    _tipped: float = 0  # the most elements of a quantised output that differed at all

    def beside(self, largest: float) -> None:
        """Take the scale of the largest gradient. It stands in for that of one which is always exactly 0."""
        if self.is_gradient and not self.scale:
            self._noise = LOOSEST * largest

    def observe_exact(self, exact: torch.Tensor) -> None:
        """Take the run in float64. It shows a gradient that is zero in truth, as that of a bias before a norm is."""
        if self.is_gradient and root_mean_square(exact) < VANISHING * root_mean_square(self.expected):
            self._noise = ROUNDING_REACH * float(self.expected.abs().max())
        self.observe(exact)

    def observe(self, other: torch.Tensor, coarse: bool = False) -> None:
        if other.shape != self.expected.shape or not other.numel():
            return
        weight = COARSE_NUDGE_WEIGHT if coarse else 1
        limits = (LOOSEST, LOOSEST_IN_16_BITS) if self.in_16_bits else (LOOSEST,)
        deviations = [Deviation(loosest, coarse) for loosest in limits]
        squares = 0.0
        for errors in self._errors(other):
            errors.mul_(weight)
            if self.is_gradient:
                squares, self._largest = squares + float(errors.square().sum()), max(self._largest, float(errors.max()))
            for deviation in deviations:
                deviation.add(errors)
        self._deviations += deviations
        self._typical = max(self._typical, math.sqrt(squares / other.numel()))
        if self._step:
            differences = excesses(other.to(self.expected.dtype), self.expected, Tolerance())
            self._tipped = max(self._tipped, weight * sum(int((errors > 0).sum()) for errors in differences))

    def tolerance(self) -> Tolerance | None:
        """Return the tolerance, or None if the reference is too ill-conditioned on these inputs to judge by."""
        if self._noise:
            return Tolerance(self._noise, LOOSEST)
        tolerance = self._from_runs(self._deviations)
        # A task that quantises its input jumps at every coarse nudge, though its answer is exact.
        if not tolerance and self.lenient and (fine := [run for run in self._deviations if not run.coarse]):
            tolerance = self._from_runs(fine)
        return tolerance or self._across_kinks()

    def _across_kinks(self) -> Tolerance | None:
        """The tolerance for a gradient that passes a kink, as a ReLU's does, and then a sum or a matrix product.

        Rounding puts a few values on the other side of the kink, and each of those moves a whole row of the gradient.
        """
        if not (self.is_gradient and self._typical <= MAX_TYPICAL):
            return None
        usual = max(FLOOR.get(self.expected.dtype.to_real(), LOOSEST), KINK_REACH * self._typical)
        most = Tolerance(usual * self.scale, usual, math.ceil(self.expected.numel() / KINK_REACH**2))
        worst = max(2 * self._largest, usual)
        return Tolerance(worst * self.scale, worst, also=most)

    def _from_runs(self, runs: list[Deviation]) -> Tolerance | None:
        tight = self._allowing([run for run in runs if run.loosest == LOOSEST])
        if not self.in_16_bits:
            return tight
        wide = self._allowing([run for run in runs if run.loosest == LOOSEST_IN_16_BITS])
        if tight and wide and wide.outliers < tight.outliers:  # those outliers are the tail of the rounding errors
            return replace(wide, also=tight)
        return tight or (wide if self.lenient else None)

    def _allowing(self, runs: list[Deviation]) -> Tolerance | None:
        if (jumps := max((run.jumps for run in runs), default=0)) > MAX_OUTLIER_SHARE * self.expected.numel():
            return None
        tolerance, dtype, few = Tolerance(outliers=MARGIN * jumps), self.expected.dtype, 0
        if is_float8(dtype):
            dtype, few = torch.float32, math.ceil(MAX_OUTLIER_SHARE * self.expected.numel())
        if self._inexact:
            error = max((run.largest for run in runs), default=0)
            relative = max(FLOOR.get(dtype.to_real(), LOOSEST), MARGIN * error)
            tolerance = replace(tolerance, atol=relative * self.scale, rtol=relative)
        if not (step := self._step):
            return tolerance
        # The least difference before it is quantised may tip an element to the next value, but it tips only a few.
        most = replace(tolerance, outliers=few + round(MARGIN * self._tipped))
        return Tolerance(tolerance.atol + step.atol, tolerance.rtol + step.rtol, tolerance.outliers, most)

    def _errors(self, other: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yield each element's error relative to `|expected| + scale`. One step of a quantised output is no error."""
        errors = excesses(other, self.expected, Tolerance(self.scale, 1) if self._inexact else Tolerance())
        if not self._step:
            return errors
        pairs = zip(errors, excesses(other, self.expected, self._step), strict=True)
        return (torch.where(steps > 1, error * (1 - 1 / steps), 0) for error, steps in pairs)

    @property
    def _step(self) -> Tolerance | None:
        """The distance from any value to the next, if the output is quantised."""
        if is_float8(dtype := self.expected.dtype):
            return Tolerance(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(dtype).eps)
        quantised = self.in_16_bits and dtype in (torch.int8, torch.uint8) and self.scale > QUANTISED_SCALE
        return Tolerance(1) if quantised else None

    @property
    def _inexact(self) -> bool:
        return self.expected.is_floating_point() or self.expected.is_complex()


def fast_exponentials() -> OperatorWatch:
    """A mode in which float32 exponentials are off in their last place, all in one direction, as a kernel's may be.

    Errors in one direction do not average out, so this shows a long sum whose terms nearly cancel.
    """

    def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name_of(func) in EXPONENTIALS and result.dtype == torch.float32:
            result.mul_(1 - torch.finfo(torch.float32).eps)
        return result

    return OperatorWatch(run)


def tf32_operands(truncate: bool) -> OperatorWatch:
    """A mode in which matrix products and convolutions see TF32 operands. cuBLAS rounds them; `tl.dot` truncates."""
    half_step = 0 if truncate else 1 << (_TF32_DROPS - 1)

    def cut(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.complex64:
            return torch.view_as_complex(cut(as_real(x)))
        if x.dtype != torch.float32:
            return x
        return ((x.view(torch.int32) + half_step) & (-1 << _TF32_DROPS)).view(torch.float32)

    def run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if is_matmul(func) and not name_of(func).endswith("_"):
            args = tree_map_only(torch.Tensor, cut, args)
        return func(*args, **kwargs)

    return OperatorWatch(run)
