"""What a batch of episodes says about the policy. Turns that cannot be scored are counted apart."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from rewards.rejection import ImportanceConfig
from rewards.scores import ScoreConfig, score
from rewards.verdict import Status, Verdict
from trainers.masks import Judged
from trainers.records import Episode, Mask, Stop

FAST = (1, 1.2, 1.5, 2)


def episode_metrics(episodes: Sequence[Episode], scoring: ScoreConfig) -> dict[str, float]:
    """Plain keys describe each episode's last turn, but `reward` is the mean score of all turns."""
    turns = [turn for episode in episodes for turn in episode.turns]
    judged = [[t.verdict for t in e.turns] for e in episodes if e.turns and e.turns[-1].verdict.status.scored]
    metrics = _outcomes([verdicts[-1] for verdicts in judged], scoring)
    best = [max(verdicts, key=lambda verdict: verdict.speedup or 0.0) for verdicts in judged]
    views = {"best": best} | {
        f"turn{number + 1}": [verdicts[number] for verdicts in judged if number < len(verdicts)]
        for number in range(max(map(len, judged), default=0))
    }
    for view, verdicts in views.items():
        metrics |= {f"{view}/{key}": value for key, value in _outcomes(verdicts, scoring).items()}
    return metrics | _means(
        reward=(value for turn in turns if (value := score(turn.verdict, scoring)) is not None),
        prompt_tokens=(len(turn.prompt_ids) for turn in turns),
        reply_tokens=(len(turn.reply_ids) for turn in turns),
        cut_off=(turn.stop is not Stop.END for turn in turns),
        out_of_context=(episode.out_of_context for episode in episodes),
        **{f"stop_{reason}": [turn.stop is reason for turn in turns] for reason in Stop},
        **{
            str(status): [turn.verdict.status is status for turn in turns]
            for status in (Status.INFRA_ERROR, Status.TASK_ERROR, Status.UNVERIFIED)
        },
    )


def mask_metrics(batch: Sequence[Judged], version: int, importance: ImportanceConfig) -> dict[str, float]:
    masks = [credit.mask for judged in batch for credit in judged.episode.credits]
    ratios = [ratio for judged in batch for turn in judged.log_ratios for ratio in turn]
    cap = math.log(importance.cap)
    return _means(
        logprob_gap=map(abs, ratios),
        over_tis_cap=(ratio > cap for ratio in ratios),
        staleness=(version - turn.policy_version for judged in batch for turn in judged.episode.turns),
        **{f"masked_{reason}": [mask is reason for mask in masks] for reason in Mask if reason is not Mask.NO_SIGNAL},
    )


def _outcomes(verdicts: Sequence[Verdict], scoring: ScoreConfig) -> dict[str, float]:
    return _means(
        reward=(score(verdict, scoring) or 0.0 for verdict in verdicts),
        correct=(verdict.correct for verdict in verdicts),
        hack=(verdict.status is Status.HACK for verdict in verdicts),
        coverage=(verdict.coverage or 0.0 for verdict in verdicts if verdict.correct),
        **{f"fast@{p}": [verdict.is_fast(p) for verdict in verdicts] for p in FAST},
    )


def _means(**series: Iterable[float]) -> dict[str, float]:
    """A mean of nothing is left out, not reported as 0."""
    return {name: fmean(values) for name, items in series.items() if (values := list(items))}
