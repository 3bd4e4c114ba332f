"""Turning scores into returns, and returns into advantages.

None marks a value that is unknown because the task or the grader failed, and not the policy.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean, stdev

from rewards import plugins

Estimator = Callable[[Sequence[float]], list[float]]


def returns_to_go(scores: Sequence[float | None], gamma: float) -> list[float | None]:
    """Compute each turn's return, `G(t) = R(t) + gamma * G(t + 1)`. It is None if it depends on an unknown score."""
    returns: list[float | None] = []
    future: float | None = 0.0
    for score in reversed(scores):
        if gamma == 0:
            future = 0.0
        future = None if score is None or future is None else score + gamma * future
        returns.append(future)
    return returns[::-1]


def grpo(returns: Sequence[float]) -> list[float]:
    """Group Relative Policy Optimisation: each advantage is `G - mean(G)`.

    A sample is part of its own baseline, which shrinks the expected gradient by 1 - 1/N.
    """
    mean = fmean(returns) if len(set(returns)) > 1 else returns[0]  # equal returns must give exactly 0
    return [value - mean for value in returns]


def trloo(returns: Sequence[float]) -> list[float]:
    """Turn-level REINFORCE Leave-One-Out: each advantage is `G - mean(the others' G)`, which is unbiased.

    A group of one sample has no baseline, so its advantage is its return.
    """
    n = len(returns)
    return list(returns) if n == 1 else [n / (n - 1) * value for value in grpo(returns)]


ESTIMATORS: dict[str, Estimator] = {"trloo": trloo, "grpo": grpo}


def estimator_named(name: str) -> Estimator:
    """Return a built-in estimator, or a user's own that is named as `module:function`."""
    if name in ESTIMATORS:
        return ESTIMATORS[name]

    def estimate(returns: Sequence[float]) -> list[float]:
        given = plugins.run(name, "algorithm.estimator", list(returns))
        with suppress(TypeError, ValueError):
            advantages = [float(value) for value in given]
            if len(advantages) == len(returns) and all(map(math.isfinite, advantages)):
                return advantages
        wanted = "one finite number for each return"
        raise plugins.PluginError(f"algorithm.estimator '{name}' must give {wanted}, but gave {given!r} for {returns}.")

    return estimate


def standardised(estimator: Estimator, floor: float) -> Estimator:
    """Wrap an estimator so that it divides advantages by the group's standard deviation.

    The divisor is at least `floor`, which keeps timing noise from becoming a large advantage.
    """

    def estimate(returns: Sequence[float]) -> list[float]:
        spread = max(stdev(returns), floor) if len(returns) > 1 else 1.0
        return [advantage / spread for advantage in estimator(returns)]

    return estimate


def turn_advantages(
    returns: Sequence[Sequence[float | None]], estimator: Estimator, across_turns: bool = False
) -> list[list[float | None]]:
    """Compute the advantages for one task's `returns[episode][turn]`.

    A group is the known returns at one turn index, or at every turn index if `across_turns` is set.
    """
    groups: defaultdict[int, dict[tuple[int, int], float]] = defaultdict(dict)
    for index, episode in enumerate(returns):
        for turn, value in enumerate(episode):
            if value is not None:
                groups[0 if across_turns else turn][index, turn] = value
    advantages: list[list[float | None]] = [[None] * len(episode) for episode in returns]
    for group in groups.values():
        for (index, turn), advantage in zip(group, estimator(list(group.values())), strict=True):
            advantages[index][turn] = advantage
    return advantages
