"""Printing a report as one table."""

from textwrap import shorten

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.gpu_check.parts import MACHINE, PARTS, Check
from benchmarks.gpu_check.report import Outcome, Report, Result

MAX_FAILURES, MAX_CHARS = 10, 300  # failures shown for a part, and a cell's length. The JSON file has everything
_WORDS = {True: Text("ok", "green"), False: Text("FAILED", "bold red"), None: Text("-")}
_OUTCOMES = {
    Outcome.PASSED: Text("passed", "bold green"),
    Outcome.FAILED: _WORDS[False],
    Outcome.SKIPPED: Text("skipped", "yellow"),
}
_CAVEATS = {
    "measured": "Times are measured on {card}.",
    "estimated": "This is the short form, on sim. No kernel ran on a GPU, and every figure is an estimate.",
    "meaningless": "THIS IS NOT A GPU RUN: the device was not seen to compute, so no figure means anything.",
}


def print_report(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    table = Table("Part, and its checks", "Result", "Found", box=box.SIMPLE_HEAD, show_edge=False)
    for part in (MACHINE, *PARTS):
        if not (result := report.parts.get(part.name)):
            table.add_row(Text(part.name, "bold"), "not run")
            continue
        table.add_row(Text(part.name, "bold"), _OUTCOMES[result.outcome], _summary(result))
        for check in _shown(result):
            table.add_row(f"  {check.name}", _WORDS[check.passed], _truncated(check.found))
    console.print(table)
    console.print(f"\n{_CAVEATS[report.timing_source].format(card=report.machine.get('card'))}", soft_wrap=True)
    console.print(_conclusion(report), soft_wrap=True)


def _summary(result: Result) -> str:
    judged = [check.passed for check in result.checks if check.passed is not None]
    counts = f"{sum(judged)} of {len(judged)} checks passed in {result.seconds:.0f} s. " if judged else ""
    earlier = f" Earlier runs of it that failed: {result.earlier_failures}." if result.earlier_failures else ""
    return _truncated(counts + result.note) + earlier


def _shown(result: Result) -> list[Check]:
    failures = [check for check in result.checks if check.detail and check.passed is False][:MAX_FAILURES]
    return [check for check in result.checks if not check.detail or check in failures]


def _truncated(text: str) -> str:
    return shorten(text, MAX_CHARS, placeholder=" ...")


def _conclusion(report: Report) -> str:
    lists = {"Failed": report.failed, "Skipped or not run": report.missing}
    return " ".join(f"{title}: {', '.join(names)}." for title, names in lists.items() if names) or "All parts passed."
