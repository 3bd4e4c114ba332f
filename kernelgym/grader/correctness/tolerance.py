"""The `strict` tolerance: as tight as the output's scale and the reference's own error allow.

An element's error is measured against `|expected| + scale`, where the scale is the output's root mean square. The
reference's own error comes from running it again in ways that an honest kernel might: in float64, on inputs that
differ in their last bits, and with the operands of matrix products cut to TF32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgym.grader.correctness.compare import Tolerance, chunks, excesses
from kernelgym.runner.dispatch import OperatorWatch, tree_map_only
from kernelgym.runner.operators import is_matmul, name_of

FLOOR = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MARGIN = 4  # times the reference's own error
LOOSEST = 0.1  # elements that would need more sit on a discontinuity, such as a tie in argmax, and are counted instead
MAX_OUTLIER_SHARE = 0.01
_TF32_DROPS = 13  # of float32's 23 bits of mantissa


def root_mean_square(tensor: torch.Tensor) -> float:
    """The root mean square of a tensor, with NaN and infinity counted as zero."""
    total = sum(
        float(chunk.abs().double().nan_to_num(0, 0, 0).square().sum()) for chunk in chunks(tensor, tensor.device)
    )
    return math.sqrt(total / max(tensor.numel(), 1))


def nudged(x: torch.Tensor) -> torch.Tensor:
    """Change `x` by a few units in the last place. Order and ties are kept, so a selection does not change."""
    return x * (1 - 2 * torch.finfo(x.dtype).eps)


@dataclass
class ReferenceNoise:
    """How far other runs of the reference fall from one of its outputs. The tolerance is derived from this."""

    expected: torch.Tensor
    scale: float
    largest: float = 0.0
    outliers: int = 0

    def observe(self, other: torch.Tensor) -> None:
        if other.shape != self.expected.shape or not other.numel():
            return
        outliers = 0
        for error in excesses(other, self.expected, Tolerance(self.scale, 1) if self._inexact else Tolerance()):
            jumps = error > LOOSEST / MARGIN
            outliers += int(jumps.sum())
            self.largest = max(self.largest, float(error.masked_fill_(jumps, 0).max()))
        self.outliers = max(self.outliers, outliers)

    def tolerance(self) -> Tolerance | None:
        """Return the tolerance, or None if the reference is too ill-conditioned on these inputs to judge by."""
        if self.outliers > MAX_OUTLIER_SHARE * self.expected.numel():
            return None
        if not self._inexact:
            return Tolerance(outliers=MARGIN * self.outliers)
        relative = max(FLOOR.get(self.expected.dtype.to_real(), LOOSEST), MARGIN * self.largest)
        return Tolerance(relative * self.scale, relative, MARGIN * self.outliers)

    @property
    def _inexact(self) -> bool:
        return self.expected.is_floating_point() or self.expected.is_complex()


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
