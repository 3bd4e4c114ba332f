"""Computing advantages for a group of episodes: scores, then returns, then each return against its baseline.

The formulas themselves, TRLOO and GRPO, are in `rewards/advantages.py`.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import pstdev

from rewards.advantages import ESTIMATORS, returns_to_go, standardised, turn_advantages
from rewards.scores import ScoreConfig, score
from rewards.shaping import SpeedBonusConfig, regressions, speed_bonuses
from trainers.config import AlgorithmConfig
from trainers.types import Credit, Episode, Mask

MIN_SPREAD = 1e-3  # of last-turn scores, as in the Dr. Kernel release


def assign_credit(group: Sequence[Episode], scoring: ScoreConfig, config: AlgorithmConfig) -> list[Episode]:
    """Return one task's episodes with a score, a return and an advantage for each turn."""
    scores = _shaped_scores(group, scoring, config.speed_bonus)
    returns = [returns_to_go(episode, config.gamma) for episode in scores]
    dropped = [regressions(episode) if config.drop_regressions else [False] * len(episode) for episode in scores]
    counted = [
        [None if drop else value for value, drop in zip(*pair, strict=True)]
        for pair in zip(returns, dropped, strict=True)
    ]
    estimator = ESTIMATORS[config.estimator]
    if config.std_floor:
        estimator = standardised(estimator, config.std_floor)
    advantages = turn_advantages(counted, estimator, across_turns=config.group == "task")
    return [
        replace(episode, credits=tuple(map(_credit, *turns)))
        for episode, *turns in zip(group, scores, returns, advantages, strict=True)
    ]


def has_signal(group: Sequence[Episode], config: AlgorithmConfig) -> bool:
    """Return whether the group's episodes differ enough to learn from, as `algorithm.signal` defines it."""
    if config.signal == "any_turn":
        return any(credit.advantage for episode in group for credit in episode.credits)
    last = [value for episode in group if episode.credits and (value := episode.credits[-1].score) is not None]
    return bool(last) and pstdev(last) >= MIN_SPREAD


def _shaped_scores(group: Sequence[Episode], scoring: ScoreConfig, bonus: SpeedBonusConfig) -> list[list[float | None]]:
    """Score each turn, and add the speed bonus, which compares the episodes at the same turn."""
    scores: list[list[float | None]] = [[] for _ in group]
    for turn in range(max(len(episode.turns) for episode in group)):
        verdicts = {index: e.turns[turn].verdict for index, e in enumerate(group) if turn < len(e.turns)}
        for index, extra in zip(verdicts, speed_bonuses(list(verdicts.values()), bonus), strict=True):
            value = score(verdicts[index], scoring)
            scores[index].append(None if value is None else value + extra)
    return scores


def _credit(value: float | None, turn_return: float | None, advantage: float | None) -> Credit:
    mask = Mask.UNSCORED if turn_return is None else Mask.REGRESSION if advantage is None else None
    return Credit(value, turn_return, advantage, mask)
