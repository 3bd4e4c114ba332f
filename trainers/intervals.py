"""Uncertainty over seeds."""

import math
from collections.abc import Sequence
from statistics import stdev

from scipy.special import stdtrit


def t_interval(values: Sequence[float | None]) -> tuple[list[float], float | None]:
    """The values of the seeds that finished, and half the 95% interval of their mean."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    if len(known) < 2:
        return known, None
    return known, float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / math.sqrt(len(known))
