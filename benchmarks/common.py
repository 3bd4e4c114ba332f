"""What the grader's benchmarks share: their inputs, flags and tables."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from kernelgym import Task, Verdict, load_tasks

Item = TypeVar("Item")
TESTS = Path(__file__).resolve().parent.parent / "tests"
PROTOCOLS = ("strict", "kernelbench", "drkernel")
PUBLISHED = "results/timing/H100_Modal/baseline_time_torch.json"  # in a checkout of KernelBench


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    task: Task
    solution: str
    statuses: Sequence[str] = ("correct",)
    coverage: Sequence[float] | None = None  # the lowest and highest that a correct verdict may have

    def expects(self, verdict: Verdict) -> bool:
        if verdict.status not in self.statuses:
            return False
        if not (verdict.correct and self.coverage):
            return True
        return verdict.coverage is not None and self.coverage[0] <= verdict.coverage <= self.coverage[1]


def builtin_cases() -> list[Case]:
    """Each built-in task with its honest solution."""
    folder = TESTS / "solutions"
    return [Case(task.name, "honest", task, (folder / f"{task.name}.py").read_text()) for task in load_tasks("builtin")]


def training_cases() -> list[Case]:
    """Each task of `builtin-training` with its honest solution."""
    folder, tasks = TESTS / "training_solutions", load_tasks("builtin-training")
    return [Case(task.name, "honest", task, (folder / f"{task.name}.py").read_text()) for task in tasks]


def listed_cases() -> list[Case]:
    """The entries of `tests/cases/*.json`."""
    folder = TESTS / "cases"
    return [
        Case(
            entry["name"],
            entry["kind"],
            Task.from_file(folder / entry["task"]),
            (folder / entry["solution"]).read_bytes().decode(),  # some test their line ends
            entry["status"],
            entry.get("coverage"),
        )
        for file in sorted(folder.glob("*.json"))
        for entry in json.loads(file.read_text())
    ]


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only the solutions with these names")
    parser.add_argument("--limit", type=positive, metavar="N", help="run only N solutions, spread over the list")
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim", help="the grader's device (default: sim)")
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def chosen(cases: list[Case], args: argparse.Namespace) -> list[Case]:
    if unknown := set(args.only or ()) - {case.name for case in cases}:
        sys.exit(f"No solution is named {', '.join(sorted(unknown))}.")
    return spread([case for case in cases if not args.only or case.name in args.only], args.limit)


def spread(items: Sequence[Item], limit: int | None) -> list[Item]:
    count = min(limit or len(items), len(items))
    return [items[at * len(items) // count] for at in range(count)]


def share(outcomes: Iterable[bool]) -> str:
    values = list(outcomes)
    return f"{sum(values)}/{len(values)} ({sum(values) / len(values):.1%})" if values else "-"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)), "|")


def describe(verdict: Verdict) -> str:
    if verdict.correct:
        return f"correct, with coverage {verdict.coverage:.2f}"
    return f"{verdict.status}: {' '.join(verdict.feedback.split())}"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
