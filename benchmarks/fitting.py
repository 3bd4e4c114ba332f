"""Fits constants to measured times, and scores an estimate against them."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.stats import spearmanr

SCORES = ("Within 1.5x", "Within 2x", "Median ratio", "Rank correlation")


class Prior(NamedTuple):
    value: float
    most: float


def fit(
    errors: Callable[[dict[str, float]], list[float]], priors: Mapping[str, Prior], pull: float
) -> dict[str, float]:
    """Robust least squares on logarithms. `pull` weighs a constant's distance from its prior against one error."""
    start, most = (np.log(column) for column in zip(*priors.values(), strict=True))

    def residuals(logs: np.ndarray) -> list[float]:
        return [*errors(dict(zip(priors, np.exp(logs).tolist(), strict=True))), *pull * (logs - start)]

    best = least_squares(residuals, start, bounds=(start - 6, most), loss="soft_l1", f_scale=0.2, ftol=1e-4).x
    return {name: float(f"{value:.3g}") for name, value in zip(priors, np.exp(best), strict=True)}


def scores(pairs: Sequence[tuple[float, float]]) -> list[str]:
    """The `SCORES` of pairs of an estimated and a measured time."""
    errors = [math.log(estimated / measured) for estimated, measured in pairs]
    within = (f"{statistics.mean(abs(error) <= math.log(factor) for error in errors):.0%}" for factor in (1.5, 2))
    correlation = spearmanr(*zip(*pairs, strict=True)).statistic
    return [*within, f"{math.exp(statistics.median(errors)):.2f}", f"{correlation:.2f}"]
