"""One function for each kind of panel."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from rewards.verdict import Status
from trainers.evaluation.statistics import t_interval
from trainers.report import searches
from trainers.report.batches import Batch, Speedups
from trainers.report.runs import Run
from trainers.report.study import Study
from trainers.report.tables import is_share, title

Curve = Mapping[float, float]
# Okabe and Ito's colours, which survive colour blindness, and two more.
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7a4fb5", "#8c6d31")
STATUS_COLOURS = {
    Status.CORRECT: "#2f9e77",
    Status.INCORRECT: "#e69f00",
    Status.HACK: "#c8323e",
    Status.COMPILE_ERROR: "#3b7fc4",
    Status.RUNTIME_ERROR: "#8e63c7",
    Status.TIMEOUT: "#8c6d31",
    Status.NO_CODE: "#8a94a0",
    Status.UNVERIFIED: "#56b4e9",
    Status.TASK_ERROR: "#cc79a7",
    Status.INFRA_ERROR: "#30363d",
}


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def learning_curve(axes: Axes, study: Study, key: str) -> None:
    for index, label in enumerate(study.labels):
        if curves := study.curves(label, key):
            _band(axes, curves, index, label)
    split = {"train": "Training: ", "eval": "Held-out: "}.get(key.partition("/")[0], "")
    axes.set(title=split + title(key, study.estimated), xlabel="Step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 5, 10]))
    if is_share(key):
        _percent(axes)


def fast_curves(axes: Axes, lines: Mapping[str, tuple[int, list[Speedups]]], estimated: bool) -> None:
    """Plot Fast@p against p. `lines` maps each label to its colour's index and each seed's speedups."""
    correct = [speedup for _, seeds in lines.values() for seed in seeds for speedup, _ in seed if speedup > 0]
    # One wild speedup must not squeeze the rest against the axis.
    grid = np.linspace(0, max(2.2, 1.1 * float(np.quantile(correct or [0], 0.95))), 300)
    for label, (index, seeds) in lines.items():
        tables = (np.array(seed) for seed in seeds if seed)
        shares = [np.average(table[:, :1] >= grid, axis=0, weights=table[:, 1]) for table in tables]
        _band(axes, [dict(zip(grid, share, strict=True)) for share in shares], index, label)
    axes.axvline(1, color="#8a94a0", linewidth=0.8, linestyle=":")
    axes.set(title="Fast@p", xlabel=f"Speedup p{' (estimated)' * estimated}", xlim=(0, grid[-1]))
    _percent(axes)


def by_turn(axes: Axes, lines: Mapping[str, tuple[int, Sequence[Batch], str]]) -> None:
    """Plot a metric at each turn and at the best. `lines` maps each label to a colour's index, batches and a metric."""
    names = {key.partition("/")[0] for _, seeds, _ in lines.values() for seed in seeds for key in seed.metrics}
    turns = range(1, sum(name.startswith("turn") for name in names) + 1)
    for label, (index, seeds, key) in lines.items():
        metrics = [seed.metrics for seed in seeds]
        _band(axes, [{n: m[f"turn{n}/{key}"] for n in turns if f"turn{n}/{key}" in m} for m in metrics], index, label)
        if best := [m[f"best/{key}"] for m in metrics if f"best/{key}" in m]:
            axes.plot(len(turns) + 1, fmean(best), "D", color=colour(index))
    ticks = turns[:: len(turns) // 8 + 1]
    axes.set_xticks([*ticks, len(turns) + 1], [*map(str, ticks), "best"])
    axes.set(xlabel="Turn", xlim=(0.7, len(turns) + 1.3))
    _percent(axes)


def statuses(axes: Axes, label: str, runs: Sequence[Run], kind: str) -> None:
    counts: defaultdict[int, Counter[Status]] = defaultdict(Counter)
    for batch in (batch for run in runs for batch in run.of(kind)):
        counts[batch.step] += batch.statuses
    steps = sorted(counts)
    seen = [status for status in Status if any(counts[step][status] for step in steps)]
    shares = np.array([[counts[step][status] / counts[step].total() for step in steps] for status in seen])
    edges = steps if len(steps) > 1 else [steps[0] - 0.5, steps[0] + 0.5]
    colours = [STATUS_COLOURS[status] for status in seen]
    axes.stackplot(edges, np.broadcast_to(shares, (len(seen), len(edges))), labels=seen, colors=colours, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))
    _percent(axes)
    axes.set(title=f"{label} ({kind})", xlabel="Step", xlim=(edges[0], edges[-1]), ylim=(0, 1))


def best_time(axes: Axes, study: Study, budget: str) -> None:
    """Plot the searches' best time against one budget. A label's seeds are averaged at every point that any has."""
    for index, label in enumerate(study.labels):
        if curves := [searches.best_times(run.trees, budget) for run in study.seeds(label) if run.trees]:
            xs = sorted({x for curve in curves for x in curve})
            ys = np.array([np.array(list(c.values()))[np.searchsorted(list(c), xs, "right") - 1] for c in curves])
            axes.step(xs, ys.mean(0), where="post", color=colour(index), label=label)
            axes.fill_between(xs, ys.min(0), ys.max(0), step="post", color=colour(index), alpha=0.13, linewidth=0)
    axes.set(title=f"Best time, of the reference's{' (estimated)' * study.estimated}", xlabel=searches.BUDGETS[budget])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=budget != "seconds"))
    _percent(axes)


def by_variant(axes: Axes, study: Study, key: str) -> None:
    for index, metrics in enumerate(study.variants.values()):
        known, half = t_interval(metrics.get(key, ()))
        if known:
            axes.barh(index, fmean(known), 0.6, xerr=half, color=colour(index), alpha=0.75, capsize=3, ecolor="#30363d")
            axes.plot(known, [index] * len(known), "o", color="white", markeredgecolor="#30363d", clip_on=False)
    axes.set_yticks(range(len(study.variants)), list(study.variants))
    axes.set(title=f"Final: {title(key, study.estimated)}", xlabel="Mean, 95% interval and seeds")
    axes.set(xlim=(0, min(1, max(axes.get_xlim()[1], 0.05))), ylim=(len(study.variants) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="x")
    axes.grid(False, axis="y")


def _band(axes: Axes, curves: Sequence[Curve], index: int, label: str) -> None:
    """Plot the mean over seeds as a line, and their range as a band."""
    xs = sorted({x for curve in curves for x in curve})
    ys = [[curve[x] for curve in curves if x in curve] for x in xs]
    dashes = ("-", "--", ":")[index // len(_PALETTE) % 3]
    marker = "o" if len(xs) < 15 else ""
    axes.plot(xs, list(map(fmean, ys)), color=colour(index), label=label, marker=marker, linestyle=dashes)
    if len(curves) > 1:
        axes.fill_between(xs, list(map(min, ys)), list(map(max, ys)), color=colour(index), alpha=0.13, linewidth=0)


def _percent(axes: Axes) -> None:
    top = min(1, max(1.1 * axes.dataLim.ymax, 0.05))
    axes.set_ylim(-0.03 * top, 1.03 * top)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
