"""The report of a run: its records, its JSON file, and joining the reports of several runs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.parts import MACHINE, PARTS, Check

VERSION = 1


class InputError(Exception):
    """An argument or a file cannot be used. The message says why."""


class Outcome(StrEnum):
    """Whether a part passed, failed or was skipped."""

    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Result:
    """The outcome and the checks of one part."""

    outcome: Outcome
    started: str  # in ISO 8601, in UTC
    seconds: float
    note: str = ""  # why it was skipped, or did not finish
    checks: tuple[Check, ...] = ()
    earlier_failures: int = 0  # runs of this part that failed, and that a join replaced with this one


@dataclass
class Report:
    """The results of some or all of the parts, on one kind of machine."""

    device: str
    machine: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Result] = field(default_factory=dict)

    @property
    def timing_source(self) -> str:
        """Where the times come from. They count as measured only if the card passed the arithmetic check."""
        if self.device == "sim":
            return "estimated"
        return "measured" if self.machine.get("computes") else "meaningless"

    @property
    def failed(self) -> list[str]:
        return [name for name, result in self.parts.items() if result.outcome is Outcome.FAILED]

    @property
    def missing(self) -> list[str]:
        """The parts that were skipped or not run."""
        ran = {name for name, result in self.parts.items() if result.outcome is not Outcome.SKIPPED}
        return [part.name for part in PARTS if part.name not in ran]

    @property
    def passed_on_gpu(self) -> bool:
        required = {part.name for part in PARTS if not part.language}.intersection(self.missing)
        return self.timing_source == "measured" and not (self.failed or required)

    def save(self, path: Path) -> None:
        """Replace the file in one step, since the harness may be killed at any time."""
        derived = {"version": VERSION, "passed_on_gpu": self.passed_on_gpu, "timing_source": self.timing_source}
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(json.dumps(derived | asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)


def load(path: Path) -> Report:
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["version"] != VERSION:
            raise InputError(f"{path} has format version {stored['version']}, and only {VERSION} can be read.")
        parts = {name: _result(**fields) for name, fields in stored["parts"].items()}
        return Report(stored["device"], dict(stored["machine"]), parts)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a report of gpu-check ({type(error).__name__}: {error}).") from None


def _result(outcome: str, checks: list[dict[str, Any]], **fields: Any) -> Result:
    return Result(Outcome(outcome), checks=tuple(Check(**check) for check in checks), **fields)


def join(reports: Sequence[Report]) -> Report:
    """Join reports from the same kind of machine. Each part's latest run counts, but a skip replaces no result."""
    first, *others = ({"device": report.device} | report.machine for report in reports)
    for other in others:
        if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
            raise InputError(f"These reports cannot be joined: {key} is {first.get(key)} and {other.get(key)}.")
    joined = Report(reports[0].device, reports[0].machine)
    for part in (MACHINE, *PARTS):
        runs = {run.started: run for report in reports if (run := report.parts.get(part.name))}
        if runs:
            *earlier, last = sorted(runs.values(), key=lambda run: (run.outcome is not Outcome.SKIPPED, run.started))
            failures = sum(run.earlier_failures + (run.outcome is Outcome.FAILED) for run in earlier)
            joined.parts[part.name] = replace(last, earlier_failures=last.earlier_failures + failures)
    return joined
