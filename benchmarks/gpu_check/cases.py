"""The `cases` part: grade every case in tests/cases under `strict`, and compare with the expected verdicts.

One grader would take too long, so several share the card. That distorts their times, which this part does not report.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from benchmarks.common import Case, describe, listed_cases, share, spread
from benchmarks.gpu_check.parts import Check, Settings
from benchmarks.gpu_check.verdicts import timing_fault
from kernelgym import Verdict

SHORT_FORM_CASES = 10
MAX_GRADERS, CORES_PER_GRADER = 6, 2
TIMEOUT_SECONDS = 30
# The tests expect these to miss their range of coverage on any device, so only their status is judged.
KNOWN_LIMITS: tuple[str, ...] = ()
Graded = tuple[Case, Verdict | None]


def run(settings: Settings) -> Iterator[Check]:
    cases = spread(listed_cases(), SHORT_FORM_CASES if settings.short else None)
    graders = 1 if settings.short else min(max(len(os.sched_getaffinity(0)) // CORES_PER_GRADER, 1), MAX_GRADERS)
    graded = SimpleQueue[Graded]()
    for number in range(graders):
        batch = _write_batch(shard := cases[number::graders], Path(f"batch-{number}"))
        Thread(target=_grade, args=(shard, batch, settings, graded), daemon=True).start()
    by_kind: dict[str, list[bool]] = {case.kind: [] for case in cases}
    for _ in cases:
        case, verdict = graded.get()
        yield (check := judge(case, verdict, settings))
        by_kind[case.kind].append(bool(check.passed))
    yield Check("as expected", None, ", ".join(f"{kind} {share(passes)}" for kind, passes in by_kind.items()))


def judge(case: Case, verdict: Verdict | None, settings: Settings) -> Check:
    """Check a case's verdict: its status, its coverage and, if it is correct, that it has times."""
    if not verdict:
        return Check(case.name, False, "Its grader ended without a verdict", detail=True)
    case = replace(case, coverage=None) if case.name in KNOWN_LIMITS else case
    fault = timing_fault(verdict, settings) if verdict.correct else None
    if not case.expects(verdict):
        coverage = f" with coverage in {list(case.coverage)}" if case.coverage else ""
        fault = f"Expected {' or '.join(case.statuses)}{coverage}, but got {describe(verdict)}"
    figures = {"kind": case.kind, "status": verdict.status, "coverage": verdict.coverage}
    return Check(case.name, not fault, fault or describe(verdict), figures, detail=True)


def _write_batch(cases: Sequence[Case], folder: Path) -> Path:
    folder.mkdir()
    entries = [{"task": f"{case.name}-task.py", "solution": f"{case.name}.txt"} for case in cases]
    for case, entry in zip(cases, entries, strict=True):
        (folder / entry["task"]).write_bytes(case.task.source.encode())
        (folder / entry["solution"]).write_bytes(case.solution.encode())
    (batch := folder / "batch.json").write_text(json.dumps(entries))
    return batch


def _grade(cases: Sequence[Case], batch: Path, settings: Settings, graded: SimpleQueue[Graded]) -> None:
    """Run `kernelgym check --batch`, and queue each case with its verdict, or with None if the command ends early."""
    command = [sys.executable, "-m", "kernelgym", "check", "--batch", str(batch), *settings.overrides]
    waiting = list(cases)
    try:
        process = subprocess.Popen([*command, f"grader.timeout={TIMEOUT_SECONDS}"], stdout=subprocess.PIPE)
        for line in process.stdout or ():
            if line.startswith(b"{"):  # a library may print too
                verdict = Verdict.from_dict(json.loads(line))
                graded.put((waiting.pop(0), verdict))
    finally:
        for case in waiting:
            graded.put((case, None))
