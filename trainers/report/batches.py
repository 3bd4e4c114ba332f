"""Summarising one episodes file for a report, so that only one file is in memory at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import TypeVar

from rewards.scores import ScoreConfig
from rewards.verdict import Status
from trainers.report.conditions import Condition, graded_under
from trainers.report.scoring import Scoring, new_credits
from trainers.run.episodes import StoredEpisode, read_episodes
from trainers.run.metrics import episode_metrics, scored_episodes, task_weights, views
from trainers.types import Credit, Episode

Item = TypeVar("Item")
Speedups = list[tuple[float, float]]  # each scored episode's, or -1 if it is not correct; and its weight


@dataclass(frozen=True)
class Sample:
    """An episode that the browser may show, with its new credit if the report scores it again."""

    episode: StoredEpisode
    rescored: tuple[Credit, ...]


@dataclass(frozen=True)
class Batch:
    """What a report keeps of one episodes file."""

    kind: str
    step: int
    episodes: int
    broken_lines: int
    metrics: dict[str, float]
    statuses: Counter[Status]
    speedups: dict[str, Speedups]  # by view
    conditions: set[Condition]
    samples: list[Sample]  # the fastest comes first


def read_batch(path: Path, kind: str, step: int, scoring: Scoring | None, keep: int) -> Batch:
    broken: list[int] = []
    episodes = list(read_episodes(path, broken.append))
    played = [episode.as_episode(rewards=not scoring) for episode in episodes]
    verdicts = [verdict for episode in episodes for verdict in episode.verdicts]
    credits = new_credits(episodes, scoring) if scoring else [()] * len(episodes)
    return Batch(
        kind,
        step,
        len(episodes),
        len(broken),
        episode_metrics(played, scoring.reward if scoring else ScoreConfig()),
        Counter(verdict.status for verdict in verdicts),
        _speedups(scored_episodes(played)),
        {condition for verdict in verdicts for condition in graded_under(verdict)},
        list(islice(_varied(map(Sample, episodes, credits)), keep)),
    )


def interleaved(lists: Iterable[Sequence[Item]]) -> Iterator[Item]:
    return (item for row in zip_longest(*lists) for item in row if item is not None)


def _speedups(episodes: Sequence[Episode]) -> dict[str, Speedups]:
    seen, shares = views(episodes), task_weights(episodes)
    return {
        view: [
            (v.speedup if v.correct and v.speedup else -1.0, share)
            for v, share in zip(seen.get(view, ()), shares, strict=True)
        ]
        for view in ("turn1", "last", "best")
    }


def _varied(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Order the samples so that outcomes take turns.

    A rare hack is then kept, however few samples there is room for.
    """
    outcomes = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: -sample.episode.speedup):
        episode = sample.episode
        outcomes[frozenset((*episode.statuses, *episode.flags, *episode.masks))].append(sample)
    fastest, *others = list(outcomes.values()) or [[]]
    return interleaved([fastest, *sorted(others, key=len)])
