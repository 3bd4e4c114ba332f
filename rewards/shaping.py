"""What a turn's neighbours change about its credit."""

from collections.abc import Sequence

from pydantic import Field

from rewards.section import Section
from rewards.verdict import Verdict


class SpeedBonusConfig(Section):
    weight: float = Field(0.0, ge=0)
    """What a group's fastest correct turn gains over its slowest."""
    pass_rate: float = Field(0.5, ge=0, le=1)
    """The share of the group that must be correct first."""


def speed_bonuses(group: Sequence[Verdict], config: SpeedBonusConfig) -> list[float]:
    """CA-GRPO: once enough of a group is correct, its speedups count, scaled from the slowest to the fastest."""
    speedups = [verdict.speedup or 0.0 for verdict in group if verdict.correct]
    scored = sum(verdict.status.scored for verdict in group)
    if len(set(speedups)) < 2 or len(speedups) / scored < config.pass_rate:
        return [0.0] * len(group)
    low, high = min(speedups), max(speedups)
    return [config.weight * ((v.speedup or 0.0) - low) / (high - low) if v.correct else 0.0 for v in group]


def regressions(scores: Sequence[float | None]) -> list[bool]:
    """Which turns of an episode scored nothing after an earlier one had scored."""
    return [
        score is not None and score <= 0 and any((earlier or 0) > 0 for earlier in scores[:turn])
        for turn, score in enumerate(scores)
    ]
