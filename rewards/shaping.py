"""Reward shaping: changes to a turn's credit that depend on the other turns of its group or episode."""

from collections.abc import Sequence

from pydantic import Field

from rewards.section import Section
from rewards.verdict import Verdict


class SpeedBonusConfig(Section):
    """The settings of the bonus that a group's faster correct turns get."""

    weight: float = Field(0.0, ge=0)
    """What a group's fastest correct turn gains over its slowest."""
    pass_rate: float = Field(0.5, ge=0, le=1)
    """The share of the group that must be correct first."""


def speed_bonuses(group: Sequence[Verdict], config: SpeedBonusConfig) -> list[float]:
    """Return each turn's speed bonus, as in KernelZero's CA-GRPO.

    Once enough of a group is correct, the bonus runs from 0 for its slowest correct turn to `weight` for its fastest.
    """
    speedups = [verdict.speedup or 0.0 for verdict in group if verdict.correct]
    scored = sum(verdict.status.scored for verdict in group)
    if len(set(speedups)) < 2 or len(speedups) / scored < config.pass_rate:
        return [0.0] * len(group)
    low, high = min(speedups), max(speedups)
    return [config.weight * ((v.speedup or 0.0) - low) / (high - low) if v.correct else 0.0 for v in group]


def regressions(scores: Sequence[float | None]) -> list[bool]:
    """Mark the turns of an episode that scored 0 or less after an earlier turn had scored more than 0."""
    return [
        score is not None and score <= 0 and any((earlier or 0) > 0 for earlier in scores[:turn])
        for turn, score in enumerate(scores)
    ]
