"""An evaluation's figures, each with a bootstrap interval over tasks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rewards.verdict import Status, Verdict
from trainers.episode_files import StoredEpisode
from trainers.metrics import FAST

RESAMPLES = 2000
GEOMEAN = "geomean_speedup"
Samples = Sequence[Verdict]  # of one task, in one view
Part = tuple[float, float]  # what a task adds to a figure's numerator, and to its denominator
Speedup = Callable[[Verdict], float | None]


@dataclass(frozen=True)
class Figure:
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
    """The chance that `k` of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def figures(episodes: Sequence[StoredEpisode], step: int, seed: int) -> list[Figure]:
    """Episodes that ended in our failure, or their task's, are left out."""
    judged = [episode for episode in episodes if episode.turns and episode.turns[-1].verdict.status.scored]
    levels = {"all": judged} | {
        str(level): [episode for episode in judged if episode.level == level]
        for level in sorted({episode.level for episode in judged if episode.level is not None})
    }
    return [
        Figure(step, level, view, baseline, metric, *estimate)
        for level, members in levels.items()
        for view, tasks in _views(members).items()
        for baseline, metric, part in _metrics(tasks)
        if (estimate := _estimate(list(map(part, tasks)), math.exp if metric == GEOMEAN else float, seed))
    ]


def _views(episodes: Sequence[StoredEpisode]) -> dict[str, list[Samples]]:
    views: defaultdict[str, defaultdict[str, list[Verdict]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        verdicts = [turn.verdict for turn in episode.turns]
        best = max(reversed(verdicts), key=lambda verdict: verdict.speedup or 0.0)
        by_turn = {f"turn{number}": verdict for number, verdict in enumerate(verdicts, 1)}
        for view, verdict in (by_turn | {"last": verdicts[-1], "best": best}).items():
            views[view][episode.task_hash].append(verdict)
    order = sorted(views, key=lambda view: (not view.startswith("turn"), len(view), view == "best", view))
    return {view: [views[view][task] for task in sorted(views[view])] for view in order}


def _metrics(tasks: Sequence[Samples]) -> Iterator[tuple[str | None, str, Callable[[Samples], Part]]]:
    yield None, "compiled", _share(lambda verdict: verdict.status not in (Status.NO_CODE, Status.COMPILE_ERROR))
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
    """Every task weighs the same, however many samples it has."""
    return lambda samples: (sum(map(holds, samples)) / len(samples), 1)


def _fast(speedup: Speedup, p: float) -> Callable[[Samples], Part]:
    return _share(lambda verdict: verdict.correct and (speedup(verdict) or 0) >= p)


def _passing(k: int) -> Callable[[Samples], Part]:
    """A task with fewer samples is judged by all that it has. Leaving it out could only flatter the figure."""
    return lambda s: (pass_at(min(k, len(s)), len(s), sum(verdict.correct for verdict in s)), 1)


def _logarithms(speedup: Speedup) -> Callable[[Samples], Part]:
    def part(samples: Samples) -> Part:
        logarithms = [math.log(value) for verdict in samples if verdict.correct and (value := speedup(verdict))]
        return sum(logarithms), len(logarithms)

    return part


def _estimate(parts: list[Part], scale: Callable[[float], float], seed: int) -> tuple[float, float, float, int] | None:
    """The value, the ends of its 95% interval, and the tasks that it rests on; or None for a mean of nothing."""
    table = np.array(parts)
    if not table[:, 1].any():
        return None
    draws = np.random.default_rng(seed).integers(len(table), size=(RESAMPLES, len(table)))
    above, below = table[:, 0][draws].sum(1), table[:, 1][draws].sum(1)
    low, high = np.quantile(above[below > 0] / below[below > 0], [0.025, 0.975])
    return scale(table[:, 0].sum() / table[:, 1].sum()), scale(low), scale(high), int(np.count_nonzero(table[:, 1]))
