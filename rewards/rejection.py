"""Rejection and importance sampling. They affect only the loss: a rejected turn stays in baselines and returns.

A log-ratio is `log p(trainer, before the update) - log p(sampler)` for one token.
"""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy
from pydantic import Field, model_validator

from rewards.scores import ScoreConfig, coverage
from rewards.section import Section
from rewards.verdict import Verdict


class MismatchConfig(Section):
    """The settings of mismatch rejection sampling (MRS), which drops turns on which sampler and trainer disagree."""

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
    """The settings of truncated importance sampling (TIS), which reweights tokens in place of dropping turns."""

    enabled: bool = False
    """Truncated importance sampling."""
    cap: float = Field(2.0, ge=1)
    """The largest weight."""


class ProfilingConfig(Section):
    """The settings of profiling-based rejection sampling (PRS), which drops correct turns with low coverage."""

    enabled: bool = True
    """Profiling-based rejection."""
    threshold: float = Field(0.3, ge=0, le=1)
    """Coverage at which a correct turn is never kept."""
    softness: float = Field(0.1, gt=0)
    """How much more it needs to be always kept."""
    exempt_speedup: float | None = Field(None, gt=0)
    """Always keep turns at least this fast."""


def mean_log_ratios(log_ratios: Sequence[Sequence[float]], config: MismatchConfig) -> list[float]:
    """Return the mean log-ratio by which MRS judges each turn, given one episode's `log_ratios[turn][token]`."""
    sums, counts = [float(numpy.sum(turn)) for turn in log_ratios], [len(turn) for turn in log_ratios]
    if config.level == "turn":
        return [total / count for total, count in zip(sums, counts, strict=True)]
    return [sum(sums) / sum(counts) for _ in log_ratios]


def mismatch_keeps(log_ratios: Sequence[Sequence[float]], config: MismatchConfig) -> list[bool]:
    """MRS: return whether each turn is kept. The geometric mean of the ratios must lie between `low` and `high`."""
    return [math.log(config.low) <= mean <= math.log(config.high) for mean in mean_log_ratios(log_ratios, config)]


def vetoed(log_ratios: Sequence[float], config: MismatchConfig) -> bool:
    """Whether a turn is rejected for having a token that the trainer would almost never have sampled."""
    return config.veto > 0 and bool(numpy.min(log_ratios) < math.log(config.veto))


def importance_weights(log_ratios: Sequence[float], config: ImportanceConfig) -> list[float]:
    """TIS: return each token's weight in the loss, which is its probability ratio, capped at `cap`."""
    weights: list[float] = numpy.exp(numpy.minimum(log_ratios, math.log(config.cap))).tolist()
    return weights


def profiling_keep_probability(verdict: Verdict, config: ProfilingConfig, scoring: ScoreConfig) -> float:
    """PRS: return the probability of keeping a turn. It rises with coverage, and failed turns are always kept."""
    exempt = config.exempt_speedup is not None and verdict.is_fast(config.exempt_speedup)
    if not config.enabled or not verdict.correct or exempt:
        return 1.0
    return min(max((coverage(verdict, scoring) - config.threshold) / config.softness, 0.0), 1.0)
