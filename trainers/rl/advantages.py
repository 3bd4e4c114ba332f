"""Computing advantages for a group of episodes: scores, then returns, then each return against its baseline.

Credit goes by graded attempt. Which attempt a turn belongs to is known before it is sampled, and a baseline holds only
other episodes' returns, so TRLOO stays unbiased however many turns and attempts an episode has.

The formulas themselves, TRLOO and GRPO, are in `rewards/advantages.py`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import pstdev

from rewards.advantages import estimator_named, returns_to_go, standardised, turn_advantages
from rewards.scores import ScoreConfig
from rewards.shaping import SpeedBonusConfig, regressions, speed_bonuses
from trainers.config import AlgorithmConfig
from trainers.rl.scores import attempt_scores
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
    estimator = estimator_named(config.estimator)
    if config.std_floor:
        estimator = standardised(estimator, config.std_floor)
    advantages = turn_advantages(counted, estimator, across_turns=config.group == "task")
    return [
        replace(episode, credits=tuple(_by_turn(episode, map(_credit, *attempts))))
        for episode, *attempts in zip(group, scores, returns, advantages, strict=True)
    ]


def has_signal(group: Sequence[Episode], config: AlgorithmConfig) -> bool:
    """Return whether the group's episodes differ enough to learn from, as `algorithm.signal` defines it."""
    if config.signal == "any_turn":
        return any(credit.advantage for episode in group for credit in episode.credits)
    last = [value for episode in group if episode.credits and (value := episode.credits[-1].score) is not None]
    return bool(last) and pstdev(last) >= MIN_SPREAD


def _shaped_scores(group: Sequence[Episode], scoring: ScoreConfig, bonus: SpeedBonusConfig) -> list[list[float | None]]:
    """Score each attempt, and add the speed bonus, which compares the episodes at the same attempt."""
    scores = [attempt_scores(episode, scoring) for episode in group]
    verdicts = [[t.verdict for t in episode.turns if t.verdict for _ in range(t.attempts)] for episode in group]
    for place in range(max(map(len, verdicts))):
        present = {index: own[place] for index, own in enumerate(verdicts) if place < len(own)}
        for index, extra in zip(present, speed_bonuses(list(present.values()), bonus), strict=True):
            if (value := scores[index][place]) is not None:
                scores[index][place] = value + extra
    return scores


def _by_turn(episode: Episode, credits: Iterable[Credit]) -> Iterator[Credit]:
    """Give each turn its attempt's credit. Only the graded turn has the score."""
    for attempt, credit in zip(episode.attempts, credits, strict=False):  # attempts left unused have no turns
        yield from [*[replace(credit, score=None)] * (len(attempt.turns) - 1), credit]


def _credit(value: float | None, turn_return: float | None, advantage: float | None) -> Credit:
    mask = Mask.UNSCORED if turn_return is None else Mask.REGRESSION if advantage is None else None
    return Credit(value, turn_return, advantage, mask)
