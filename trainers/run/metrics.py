"""Metrics of a batch of episodes. docs/runs.md defines each one."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from rewards.rejection import ImportanceConfig
from rewards.scores import ScoreConfig, score
from rewards.verdict import Status, Verdict
from trainers.rl.rows import MaskedEpisode
from trainers.types import Episode, Mask, StopReason

FAST = (1, 1.2, 1.5, 2)


def episode_metrics(episodes: Sequence[Episode], scoring: ScoreConfig) -> dict[str, float]:
    """Return the episodes' metrics. Keys with no prefix describe last turns, but `reward` averages all turns."""
    turns = [turn for episode in episodes for turn in episode.turns]
    counted = scored_episodes(episodes)
    shares = task_weights(counted)
    metrics: dict[str, float] = {}
    for view, verdicts in views(counted).items():
        outcomes = _outcomes(verdicts, shares, scoring)
        metrics |= outcomes if view == "last" else prefixed(view, outcomes)
    return metrics | _means(
        reward=(value for turn in turns if (value := score(turn.verdict, scoring)) is not None),
        prompt_tokens=(len(turn.prompt_ids) for turn in turns),
        reply_tokens=(len(turn.reply_ids) for turn in turns),
        cut_off=(turn.stop is not StopReason.END for turn in turns),
        out_of_context=(episode.out_of_context for episode in episodes),
        **{f"stop_{reason}": [turn.stop is reason for turn in turns] for reason in StopReason},
        **{
            str(status): [turn.verdict.status is status for turn in turns]
            for status in (Status.INFRA_ERROR, Status.TASK_ERROR, Status.UNVERIFIED)
        },
    )


def mask_metrics(batch: Sequence[MaskedEpisode], version: int, importance: ImportanceConfig) -> dict[str, float]:
    """Return the share of turns under each mask, and how far the sampler is from the learner."""
    masks = [credit.mask for entry in batch for credit in entry.episode.credits]
    ratios = [ratio for entry in batch for turn in entry.log_ratios for ratio in turn]
    cap = math.log(importance.cap)
    return _means(
        logprob_gap=map(abs, ratios),
        over_tis_cap=(ratio > cap for ratio in ratios),
        staleness=(version - turn.policy_version for entry in batch for turn in entry.episode.turns),
        **{f"masked_{reason}": [mask is reason for mask in masks] for reason in Mask if reason is not Mask.NO_SIGNAL},
    )


def prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _outcomes(verdicts: Sequence[Verdict], shares: Sequence[float], scoring: ScoreConfig) -> dict[str, float]:
    series: dict[str, Sequence[float]] = {
        "reward": [score(verdict, scoring) or 0.0 for verdict in verdicts],
        "correct": [verdict.correct for verdict in verdicts],
        "hack": [verdict.status is Status.HACK for verdict in verdicts],
        **{f"fast@{p}": [verdict.is_fast(p) for verdict in verdicts] for p in FAST},
    }
    coverage = _means(coverage=(verdict.coverage or 0.0 for verdict in verdicts if verdict.correct))
    return {name: fmean(values, shares) for name, values in series.items()} | coverage


def _means(**series: Iterable[float]) -> dict[str, float]:
    """Return the mean of each series. An empty series is left out, rather than reported as 0."""
    return {name: fmean(values) for name, items in series.items() if (values := list(items))}


def scored_episodes(episodes: Iterable[Episode]) -> list[Episode]:
    """Return the episodes that did not end in an `infra_error` or a `task_error`."""
    return [episode for episode in episodes if episode.turns and episode.turns[-1].verdict.status.scored]


def views(episodes: Sequence[Episode]) -> dict[str, list[Verdict]]:
    """Pick one verdict per episode for each view: `turn1`, `turn2` and so on, `last` and `best`.

    An episode that ended early keeps its last verdict. Otherwise later turns would count only the longer episodes.
    """
    rows = [[turn.verdict for turn in episode.turns] for episode in episodes]
    if not rows:
        return {}
    by_turn = {f"turn{n}": [row[:n][-1] for row in rows] for n in range(1, max(map(len, rows)) + 1)}
    best = [max(reversed(row), key=lambda verdict: verdict.speedup or 0.0) for row in rows]
    return by_turn | {"last": [row[-1] for row in rows], "best": best}


def task_weights(episodes: Sequence[Episode]) -> list[float]:
    """Return a weight for each episode, such that every task weighs the same however many episodes it has."""
    counts = Counter(episode.task.hash for episode in episodes)
    return [1 / counts[episode.task.hash] for episode in episodes]
