"""The page's tables, as text."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from trainers.evaluation.statistics import t_interval
from trainers.report.conditions import NAMES
from trainers.report.results import EvaluationResults, Row
from trainers.report.study import Study

HEADLINES = ("correct", "fast@1", "fast@1.2", "hack", "reward")
_SHARES = ("compiled", "correct", "hack", "fast@", "pass@", "coverage", "no_signal", "masked_")
_BASELINES = {"eager": " over eager", "compile": " over torch.compile"}


@dataclass(frozen=True)
class Cell:
    """A table cell: a figure, and a smaller note beside it."""

    text: str
    aside: str = ""


Table = dict[str, dict[str, Cell]]  # by row, then by column


def is_share(key: str) -> bool:
    return key.rpartition("/")[2].startswith(_SHARES)


def title(key: str, estimated: bool) -> str:
    name = key.removeprefix("eval/").removeprefix("train/").replace("_", " ")
    return name[:1].upper() + name[1:] + " (est.)" * (estimated and ("fast@" in key or "speedup" in key))


def headline_table(study: Study) -> Table:
    """Return each run's headline metrics at its last step, with their first values beside them."""
    table: Table = defaultdict(dict)
    for run in study.runs:
        if run.source.role or run.source.name in study.evaluations:
            continue
        kind = "eval" if run.curve("eval/correct") else "train"
        for key in HEADLINES:
            if curve := run.curve(f"{kind}/{key}"):
                first, last = min(curve), max(curve)
                before = f"from {_figure(key, curve[first])} at step {first}" * (first < last)
                row = f"{run.source.name}, {'held-out' if kind == 'eval' else 'training'} tasks, step {last}"
                table[row][title(key, study.estimated)] = Cell(_figure(key, curve[last]), before)
    return table


def variant_table(study: Study, headlines: bool) -> Table:
    """Return the headline metrics with a row per variant, or else all metrics with a column per variant."""
    table: Table = defaultdict(dict)
    for variant, metrics in study.variants.items():
        if headlines:
            done = max((len(t_interval(values)[0]) for values in metrics.values()), default=0)
            table[variant]["Seeds"] = Cell(f"{done} of {max(map(len, metrics.values()), default=0)}")
        for key, values in metrics.items():
            known, half = t_interval(values)
            cell = Cell(_figure(key, fmean(known) if known else None), f"± {_figure(key, half)}" * (half is not None))
            if not headlines:
                table[title(key, study.estimated)][variant] = cell
            elif key.removeprefix("eval/") in (*HEADLINES, "geomean_speedup"):
                table[variant][title(key, study.estimated)] = cell
    return table


def evaluation_tables(results: EvaluationResults, estimated: bool) -> dict[str, Table]:
    """Return a table for each level, at the latest step."""
    step = max((row.step for row in results.rows), default=0)
    levels: defaultdict[str, list[Row]] = defaultdict(list)
    for row in sorted((row for row in results.rows if row.step == step), key=lambda row: row.level != "all"):
        levels["All levels" if row.level == "all" else f"Level {row.level}"].append(row)
    return {
        f"{level}: {max(row.tasks for row in rows)} tasks, step {step}": _level_table(rows, estimated)
        for level, rows in levels.items()
    }


def conditions_table(study: Study) -> Table:
    return {
        run.source.name: {
            name[0].upper() + name[1:]: Cell(", ".join(sorted(v for k, v in run.conditions if k == name)) or "-")
            for name in NAMES
        }
        for run in study.runs
    }


def _level_table(rows: Sequence[Row], estimated: bool) -> Table:
    table: Table = defaultdict(dict)
    one_turn = not any(row.view == "turn2" for row in rows)  # then all views are the same
    for row in (row for row in rows if row.view == "last" or not one_turn):
        name = title(row.metric + _BASELINES.get(row.baseline or "", ""), estimated)
        interval = f"{_figure(row.metric, row.low)} to {_figure(row.metric, row.high)}" * (row.low is not None)
        table[name][row.view.replace("turn", "turn ").capitalize()] = Cell(_figure(row.metric, row.value), interval)
    return table


def _figure(key: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:.1%}" if is_share(key) else f"{value:.2f}" + "x" * ("speedup" in key)
