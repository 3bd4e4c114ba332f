"""Rejection and importance sampling. They touch only the loss: a rejected turn stays in baselines and returns.

A log-ratio is `log p(trainer, before the update) - log p(sampler)` for one token.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, Self

from pydantic import Field, model_validator

from rewards.scores import ScoreConfig, coverage
from rewards.section import Section
from rewards.verdict import Verdict


class MismatchConfig(Section):
    enabled: bool = True
    """Mismatch rejection."""
    level: Literal["trajectory", "turn"] = "trajectory"
    """What is kept or rejected as one."""
    low: float = Field(0.999, gt=0)
    """The bottom of the band for the geometric mean of the ratios."""
    high: float = Field(1.001, gt=0)
    """The top of that band."""
    veto: float = Field(1e-4, ge=0, lt=1)
    """One ratio below this rejects its turn."""

    @model_validator(mode="after")
    def _band_holds_one(self) -> Self:
        if not self.low <= 1 <= self.high:
            raise ValueError(f"low ({self.low}) and high ({self.high}) must lie on either side of 1")
        return self


class ImportanceConfig(Section):
    enabled: bool = False
    """Truncated importance sampling."""
    cap: float = Field(2.0, ge=1)
    """The largest weight."""


class ProfilingConfig(Section):
    enabled: bool = True
    """Profiling-based rejection."""
    threshold: float = Field(0.3, ge=0, le=1)
    """Coverage at which a correct turn is never kept."""
    softness: float = Field(0.1, gt=0)
    """How much more it needs to be always kept."""
    exempt_speedup: float | None = Field(None, gt=0)
    """Always keep turns at least this fast."""


def mean_log_ratios(log_ratios: Sequence[Sequence[float]], config: MismatchConfig) -> list[float]:
    """What MRS judges each turn of one episode by, given `log_ratios[turn][token]`."""
    trajectory = [ratio for turn in log_ratios for ratio in turn]
    return [fmean(turn if config.level == "turn" else trajectory) for turn in log_ratios]


def mismatch_keeps(log_ratios: Sequence[Sequence[float]], config: MismatchConfig) -> list[bool]:
    """MRS: the geometric mean of the ratios must lie in the band."""
    return [math.log(config.low) <= mean <= math.log(config.high) for mean in mean_log_ratios(log_ratios, config)]


def vetoed(log_ratios: Sequence[float], config: MismatchConfig) -> bool:
    """One token that the trainer would almost never have drawn rejects its turn."""
    return config.veto > 0 and min(log_ratios) < math.log(config.veto)


def importance_weights(log_ratios: Sequence[float], config: ImportanceConfig) -> list[float]:
    """TIS: each token's loss is weighted by its ratio, truncated."""
    return [math.exp(min(ratio, math.log(config.cap))) for ratio in log_ratios]


def profiling_keep_probability(verdict: Verdict, config: ProfilingConfig, scoring: ScoreConfig) -> float:
    """PRS: a correct turn is kept more often the more of the work its kernels do. Failures are always kept."""
    exempt = config.exempt_speedup is not None and verdict.is_fast(config.exempt_speedup)
    if not config.enabled or not verdict.correct or exempt:
        return 1.0
    return min(max((coverage(verdict, scoring) - config.threshold) / config.softness, 0.0), 1.0)
