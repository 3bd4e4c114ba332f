"""Metrics of a batch of episodes. docs/runs.md defines each one."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy

from rewards.rejection import ImportanceConfig
from rewards.scores import ScoreConfig
from rewards.verdict import Status, Verdict
from trainers.rl.rows import MaskedEpisode
from trainers.rl.scores import attempt_scores
from trainers.types import Episode, Mask, StopReason

FAST = (1, 1.2, 1.5, 2)


def episode_metrics(episodes: Sequence[Episode], scoring: ScoreConfig) -> dict[str, float]:
    """Return the episodes' metrics. Keys with no prefix describe last attempts, but `reward` averages all attempts."""
    turns = [turn for episode in episodes for turn in episode.turns]
    verdicts = [verdict for episode in episodes for verdict in episode.verdicts]
    counted = scored_episodes(episodes)
    shares, scores = task_weights(counted), {id(episode): attempt_scores(episode, scoring) for episode in episodes}
    metrics: dict[str, float] = {}
    for view, places in _places(counted).items():
        chosen = list(zip(counted, places, strict=True))
        outcomes = {"reward": fmean([scores[id(episode)][at] or 0.0 for episode, at in chosen], shares)}
        outcomes |= _outcomes([episode.verdicts[at] for episode, at in chosen], shares)
        metrics |= outcomes if view == "last" else prefixed(view, outcomes)
    return (
        metrics
        | _tool_metrics([episode for episode in episodes if episode.tools])
        | _means(
            reward=(value for episode in episodes for value in scores[id(episode)] if value is not None),
            prompt_tokens=(len(turn.prompt_ids) for turn in turns),
            reply_tokens=(len(turn.reply_ids) for turn in turns),
            cut_off=(turn.stop is not StopReason.END for turn in turns),
            out_of_context=(episode.out_of_context for episode in episodes),
            **{f"stop_{reason}": [turn.stop is reason for turn in turns] for reason in StopReason},
            **{
                str(status): [verdict.status is status for verdict in verdicts]
                for status in (Status.INFRA_ERROR, Status.TASK_ERROR, Status.UNVERIFIED)
            },
        )
    )


def mask_metrics(batch: Sequence[MaskedEpisode], version: int, importance: ImportanceConfig) -> dict[str, float]:
    """Return the share of turns under each mask, and how far the sampler is from the learner."""
    masks = [credit.mask for entry in batch for credit in entry.episode.credits]
    ratios = [numpy.asarray(turn) for entry in batch for turn in entry.log_ratios]
    cap, tokens = math.log(importance.cap), sum(map(len, ratios))
    sums = {
        "logprob_gap": sum(abs(turn).sum() for turn in ratios),
        "over_tis_cap": sum((turn > cap).sum() for turn in ratios),
    }
    return {name: float(total / tokens) for name, total in sums.items() if tokens} | _means(
        staleness=(version - turn.policy_version for entry in batch for turn in entry.episode.turns),
        **{f"masked_{reason}": [mask is reason for mask in masks] for reason in Mask if reason is not Mask.NO_SIGNAL},
    )


def prefixed(prefix: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _tool_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the turns of an episode with tools, and its calls of each tool."""
    names = [tool["function"]["name"] for episode in episodes[:1] for tool in episode.tools]
    messages = [[turn.message or {} for turn in episode.turns] for episode in episodes]
    used = [Counter(call["function"]["name"] for one in own for call in one.get("tool_calls", ())) for own in messages]
    bad = (sum(turn.bad_calls for turn in episode.turns) for episode in episodes)
    by_tool = {f"calls_{name}": [calls[name] for calls in used] for name in names}
    return _means(turns=map(len, messages), bad_calls=bad, **by_tool)


def _outcomes(verdicts: Sequence[Verdict], shares: Sequence[float]) -> dict[str, float]:
    series: dict[str, Sequence[float]] = {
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
    return [episode for episode in episodes if episode.turns and episode.verdicts[-1].status.scored]


def views(episodes: Sequence[Episode]) -> dict[str, list[Verdict]]:
    """Pick one verdict per episode for each view: `turn1`, `turn2` and so on, `last` and `best`.

    An episode that ended early keeps its last verdict. Otherwise later turns would count only the longer episodes.
    """
    rows = [episode.verdicts for episode in episodes]
    return {view: [row[at] for row, at in zip(rows, places, strict=True)] for view, places in _places(episodes).items()}


def _places(episodes: Sequence[Episode]) -> dict[str, list[int]]:
    """Return each view as an index into each episode's verdicts."""
    if not (rows := [episode.verdicts for episode in episodes]):
        return {}
    by_turn = {f"turn{n}": [min(n, len(row)) - 1 for row in rows] for n in range(1, max(map(len, rows)) + 1)}
    best = [max((verdict.speedup or 0.0, at) for at, verdict in enumerate(row))[1] for row in rows]
    return by_turn | {"last": [len(row) - 1 for row in rows], "best": best}


def task_weights(episodes: Sequence[Episode]) -> list[float]:
    """Return a weight for each episode, such that every task weighs the same however many episodes it has."""
    counts = Counter(episode.task.hash for episode in episodes)
    return [1 / counts[episode.task.hash] for episode in episodes]
