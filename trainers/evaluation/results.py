"""An evaluation's results: as JSON, as CSV, and as tables for the terminal."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field, fields
from itertools import groupby
from pathlib import Path
from textwrap import shorten
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelgym.config import GraderConfig
from kernelgym.text import printable
from rewards.verdict import Status
from trainers.evaluation.samples import REASON_CHARS, Sample, commonest_errors, samples_of
from trainers.evaluation.statistics import GEOMEAN, Figure, figures
from trainers.report.conditions import FORWARD, describe_shapes, mode_of, passes_of
from trainers.report.results import describe_errors
from trainers.run.disk import atomic, write_atomically
from trainers.run.episodes import StoredEpisode
from trainers.run.folder import RESULTS
from trainers.types import StopReason

_VERDICT_FIELDS = ("device", "gpu", "protocol", "timing_source", "dtype")
CONDITIONS = (*_VERDICT_FIELDS, "passes", "mode", "shapes", "hidden_workloads")
SHOWN_ERRORS = 5
_COUNTED_APART = (Status.INFRA_ERROR, Status.TASK_ERROR, Status.UNVERIFIED)


@dataclass
class Results:
    """An evaluation's figures, with its samples, its errors and the conditions of grading."""

    grader: GraderConfig = field(default_factory=GraderConfig)
    rows: list[Figure] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    samples: list[Sample] = field(default_factory=list)
    cut_off: int = 0  # replies
    seen: dict[str, set[str]] = field(default_factory=lambda: {name: set() for name in CONDITIONS})

    def add(
        self,
        episodes: Sequence[StoredEpisode],
        step: int,
        seed: int,
        tasks: int,
        files: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Add one step's episodes. `files` names each task's ready solutions, by its hash."""
        self.samples += samples_of(episodes, step, files or {})
        self.rows += figures(episodes, step, seed)
        verdicts = [verdict for episode in episodes for verdict in episode.verdicts]
        self.errors.update({f"{status}_turns": sum(v.status is status for v in verdicts) for status in _COUNTED_APART})
        self.cut_off += sum(turn.stop is not StopReason.END for episode in episodes for turn in episode.turns)
        self.errors["out_of_context_episodes"] += sum(episode.out_of_context for episode in episodes)
        self.errors["skipped_tasks"] = tasks - len({episode.task_hash for episode in episodes if episode.turns})
        found = {name: [getattr(verdict, name) for verdict in verdicts] for name in _VERDICT_FIELDS}
        found |= {"passes": list(map(passes_of, verdicts)), "mode": list(map(mode_of, verdicts))}
        found |= {"shapes": [describe_shapes(self.grader.shapes)], "hidden_workloads": [self.grader.hidden_workloads]}
        for name, values in found.items():
            self.seen[name].update(map(str, filter(None, values)))

    @property
    def conditions(self) -> dict[str, str | None]:
        return {name: " and ".join(sorted(values)) or None for name, values in self.seen.items()}

    def write(self, folder: Path) -> None:
        conditions = self.conditions
        header = [column.name for column in fields(Figure)] + list(conditions)
        write_csv(folder / "results.csv", header, ([*astuple(row), *conditions.values()] for row in self.rows))
        write_csv(folder / "samples.csv", [column.name for column in fields(Sample)], map(astuple, self.samples))
        statuses = Counter(sample.status for sample in self.samples if sample.step == self.samples[-1].step)
        rows = list(map(asdict, self.rows))
        write_json(
            folder / RESULTS,
            {"version": 1, "conditions": conditions, "rows": rows, "errors": self.errors, "statuses": statuses},
        )

    def show(self, console: Console) -> None:
        for table in self._tables():
            console.print(table, soft_wrap=False)
        console.print("Shares are in percent. Below each figure is its 95% interval.")
        console.print(describe(self.conditions))
        if mixed := [name for name, values in self.seen.items() if len(values) > 1]:
            console.print(f"Warning: these figures mix verdicts that differ in {', '.join(mixed)}.", style="bold red")
        self._show_samples(console)
        console.print(describe_errors(self.errors))
        if self.cut_off:
            console.print(
                f"{self.cut_off} replies were cut off, by policy.max_reply_tokens or the context. Those that may have "
                "been thinking are no_code. For an endpoint that does not think, set policy.enable_thinking=false."
            )

    def _show_samples(self, console: Console) -> None:
        """Print the latest step's samples by status, and their commonest errors."""
        step = max((sample.step for sample in self.samples), default=0)
        samples = [sample for sample in self.samples if sample.step == step]
        counts = Counter(sample.status for sample in samples).most_common()
        console.print(f"\nThe {len(samples)} samples ended as: {', '.join(f'{n} {status}' for status, n in counts)}.")
        if errors := commonest_errors(samples, SHOWN_ERRORS):
            console.print("The commonest errors, each with one example:", *map(_error_line, errors), sep="\n")
        if unverified := [sample for sample in samples if sample.status is Status.UNVERIFIED]:
            warning = f"Warning: this machine could not judge {len(unverified)} samples. They count as failures:"
            reasons = map(_error_line, commonest_errors(unverified, SHOWN_ERRORS))
            console.print(warning, *reasons, sep="\n", style="bold red")

    def _tables(self) -> Iterator[Table]:
        steps, levels = {row.step for row in self.rows}, {row.level for row in self.rows}
        if len(steps) > 1:
            rows = [row for row in self.rows if (row.level, row.view) == ("all", "last")]
            yield from _tables("By checkpoint, last turn", [(f"step {row.step}", row) for row in rows])
        latest = [row for row in self.rows if row.step == max(steps) and (row.level == "all" or len(levels) > 2)]
        for level, members in groupby(latest, lambda row: row.level):
            rows = list(members)
            title = f"{'All' if level == 'all' else f'Level {level},'} {max(row.tasks for row in rows)} tasks"
            one_turn = not any(row.view == "turn2" for row in rows)
            shown = [(row.view, row) for row in rows if row.view == "last" or not one_turn]
            yield from _tables(title + f", step {max(steps)}" * (len(steps) > 1), shown)


def _error_line(error: tuple[int, Sample]) -> Text:
    count, sample = error
    reason = shorten(sample.error or "", REASON_CHARS, placeholder=" ...")
    return Text(printable(f"{count:5}  {sample.status}: {reason} ({sample.file or sample.task})"))


def describe(conditions: dict[str, str | None]) -> str:
    times = "Times are estimates: no kernel ran on a GPU" if conditions["timing_source"] == "estimated" else "Times are"
    times += f" {conditions['timing_source']}" * (conditions["timing_source"] != "estimated")
    # Only what is not the default is said, which is also all that results from before these conditions can have.
    usual = {"passes": FORWARD, "mode": "eval", "shapes": None, "hidden_workloads": None}
    others = "".join(
        f" {name.replace('_', ' ').capitalize()}: {printable(value)}."
        for name, default in usual.items()
        if (value := conditions.get(name)) and value != default
    )
    return f"Device: {conditions['device']} ({conditions['gpu']}). Protocol: {conditions['protocol']}.{others} {times}."


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=1) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file. Text that starts like a formula is quoted, so that a spreadsheet does not run it."""

    def cell(value: Any) -> Any:
        return "'" * value.startswith(("=", "+", "-", "@")) + printable(value) if isinstance(value, str) else value

    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(cell, row) for row in (header, *rows))


def interval_cell(value: float, low: float, high: float, share: bool) -> Text:
    text = [f"{100 * x:.1f}" if share else f"{x:.2f}" for x in (value, low, high)]
    return Text.assemble(text[0], (f"\n{text[1]}..{text[2]}", "dim"))


def _tables(title: str, labelled: list[tuple[str, Figure]]) -> Iterator[Table]:
    for baseline in dict.fromkeys(row.baseline for _, row in labelled):
        cells = {(label, row.metric): row for label, row in labelled if row.baseline == baseline}
        metrics = list(dict.fromkeys(metric for _, metric in cells))
        if baseline and GEOMEAN not in metrics:  # nothing is correct, so nothing is fast
            continue
        passes = [metric for metric in metrics if metric.startswith("pass@")]
        metrics = [metric for metric in metrics if metric not in ("pass@1", *passes[:-1])]  # the files have every k
        against = {None: "", "eager": ": against eager PyTorch", "compile": ": against torch.compile"}[baseline]
        headers = (metric.removesuffix("_speedup") for metric in metrics)
        table = Table("", *headers, title=title + against, box=box.SIMPLE_HEAD, title_justify="left", min_width=60)
        table.collapse_padding, table.pad_edge = True, False  # so that intervals fit in 80 columns
        for label in dict.fromkeys(label for label, _ in cells):
            found = (cells.get((label, metric)) for metric in metrics)
            table.add_row(label, *(_figure_cell(figure) if figure else "-" for figure in found))
        yield table


def _figure_cell(figure: Figure) -> Text:
    if figure.low is None or figure.high is None:
        return Text(f"{figure.value:.2f}")
    return interval_cell(figure.value, figure.low, figure.high, figure.metric != GEOMEAN)
