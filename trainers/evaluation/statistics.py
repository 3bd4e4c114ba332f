"""An evaluation's figures with intervals over tasks, and t intervals over seeds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from rewards.verdict import Status, Verdict
from trainers.run.episodes import StoredEpisode
from trainers.run.metrics import FAST, scored_episodes, views

RESAMPLES = 2000
GEOMEAN = "geomean_speedup"
Samples = Sequence[Verdict]  # of one task, in one view
Part = tuple[float, float]  # what a task adds to a figure's numerator, and to its denominator
Estimate = tuple[float, float, float, int]  # a value, the ends of its 95% interval, and the tasks behind it
Speedup = Callable[[Verdict], float | None]


@dataclass(frozen=True)
class Figure:
    """One metric for one step, level, view and baseline, with its 95% interval."""

    step: int
    level: str
    view: str
    baseline: str | None
    metric: str
    value: float
    low: float
    high: float
    tasks: int


def pass_at(k: int, samples: int, correct: int) -> float:
    """Return the chance that `k` of the samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def t_interval(values: Sequence[float | None]) -> tuple[list[float], float | None]:
    """Return the values of the seeds that finished, and the half-width of the 95% interval of their mean."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    if len(known) < 2:
        return known, None
    return known, float(stdtrit(len(known) - 1, 0.975)) * stdev(known) / math.sqrt(len(known))


def figures(episodes: Sequence[StoredEpisode], step: int, seed: int) -> list[Figure]:
    """Compute all figures. Episodes that ended in an `infra_error` or a `task_error` are left out."""
    levels = {"all": episodes} | {
        str(level): [episode for episode in episodes if episode.level == level]
        for level in sorted({episode.level for episode in episodes if episode.level is not None})
    }
    return [
        Figure(step, level, view, baseline, metric, *estimate)
        for level, members in levels.items()
        for view, tasks in _by_task(members)
        for baseline, metric, part in _metrics(tasks)
        if (estimate := _geomean(list(map(part, tasks)), seed) if metric == GEOMEAN else _mean_share(tasks, part))
    ]


def _by_task(stored: Sequence[StoredEpisode]) -> Iterator[tuple[str, list[Samples]]]:
    episodes = scored_episodes(episode.as_episode() for episode in stored)
    for view, verdicts in views(episodes).items():
        tasks = defaultdict(list)
        for episode, verdict in zip(episodes, verdicts, strict=True):
            tasks[episode.task.hash].append(verdict)
        yield view, [tasks[task] for task in sorted(tasks)]


def _compiled(verdict: Verdict) -> bool:
    never_ran = verdict.status is Status.TIMEOUT and not verdict.checked_shapes
    return verdict.status not in (Status.NO_CODE, Status.COMPILE_ERROR) and not never_ran


def _metrics(tasks: Sequence[Samples]) -> Iterator[tuple[str | None, str, Callable[[Samples], Part]]]:
    yield None, "compiled", _share(_compiled)
    yield None, "correct", _share(lambda verdict: verdict.correct)
    yield None, "hack", _share(lambda verdict: verdict.status is Status.HACK)
    most = max(map(len, tasks))
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}):
        yield None, f"pass@{k}", _passing(k)
    graded = tasks[0][0].baseline
    baselines: dict[str, Speedup] = {"compile" if graded == "compile" else "eager": lambda verdict: verdict.speedup}
    if graded == "both":
        baselines["compile"] = lambda verdict: verdict.compiled_speedup
    for baseline, speedup in baselines.items():
        yield from ((baseline, f"fast@{p}", _fast(speedup, p)) for p in FAST)
        yield baseline, GEOMEAN, _logarithms(speedup)


def _share(holds: Callable[[Verdict], bool]) -> Callable[[Samples], Part]:
    """Build the share of samples for which `holds` is true. Every task weighs the same."""
    return lambda samples: (sum(map(holds, samples)) / len(samples), 1)


def _fast(speedup: Speedup, p: float) -> Callable[[Samples], Part]:
    return _share(lambda verdict: verdict.correct and (speedup(verdict) or 0) >= p)


def _passing(k: int) -> Callable[[Samples], Part]:
    """Build pass@k. A task with fewer than `k` samples is judged by all that it has, rather than left out."""
    return lambda s: (pass_at(min(k, len(s)), len(s), sum(verdict.correct for verdict in s)), 1)


def _logarithms(speedup: Speedup) -> Callable[[Samples], Part]:
    def part(samples: Samples) -> Part:
        logarithms = [math.log(value) for verdict in samples if verdict.correct and (value := speedup(verdict))]
        return sum(logarithms), len(logarithms)

    return part


def _mean_share(tasks: Sequence[Samples], part: Callable[[Samples], Part]) -> Estimate:
    """Estimate a share, with Korn and Graubard's interval: Clopper and Pearson's, for the samples' effective number.

    A task's samples are alike, so that number lies between those of tasks and of samples. At 0 or 1 it is the tasks'.
    """
    shares = [part(samples)[0] for samples in tasks]
    mean, count = fmean(shares), float(len(shares))
    if 0 < mean < 1 and count > 1:
        spread = variance(shares) / count * (stdtrit(count - 1, 0.975) / ndtri(0.975)) ** 2
        count = min(max(mean * (1 - mean) / spread if spread else math.inf, count), sum(map(len, tasks)))
    low = betaincinv(mean * count, (1 - mean) * count + 1, 0.025) if mean > 0 else 0
    high = betaincinv(mean * count + 1, (1 - mean) * count, 0.975) if mean < 1 else 1
    return mean, float(low), float(high), len(shares)


def _geomean(parts: list[Part], seed: int) -> Estimate | None:
    """Estimate the geometric mean, with a bootstrap interval over tasks. Return None if no sample is correct."""
    table = np.array(parts)
    if not table[:, 1].any():
        return None
    draws = np.random.default_rng(seed).integers(len(table), size=(RESAMPLES, len(table)))
    above, below = table[:, 0][draws].sum(1), table[:, 1][draws].sum(1)
    low, high = np.quantile(above[below > 0] / below[below > 0], [0.025, 0.975])
    mean, tasks = table[:, 0].sum() / table[:, 1].sum(), int(np.count_nonzero(table[:, 1]))
    return math.exp(mean), math.exp(low), math.exp(high), tasks
