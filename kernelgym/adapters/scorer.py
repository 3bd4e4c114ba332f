"""What all adapters share: a pool that grades, a score for each verdict, and the metrics to log."""

from collections.abc import Mapping
from typing import Any

from kernelgym.config import validate
from kernelgym.envs.settings import Settings
from kernelgym.grader.extract import code_in
from kernelgym.pool.start import open_pool
from rewards.attempt import Attempt
from rewards.scores import check_score, score
from rewards.verdict import Status, Verdict


class Scorer:
    """A grading pool and a score function, built from an adapter's keyword arguments."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.config = config = validate(Settings, settings)
        check_score(config.reward, config.grader.baseline)
        self.pool = open_pool(config.pool, config.grader, config.seed)

    def score(self, verdict: Verdict, reply: str, tokens: int | None = None, number: int = 1) -> float | None:
        return score(verdict, self.config.reward, Attempt.of(reply, code_in(reply), tokens, number))


def metrics_of(verdict: Verdict) -> dict[str, float]:
    """Return one verdict's metrics as numbers, for the other trainer to average and log."""
    return {
        "correct": float(verdict.correct),
        "hack": float(verdict.status is Status.HACK),
        "fast@1.2": float(verdict.is_fast(1.2)),
        "unscored": float(not verdict.status.scored),
    }
