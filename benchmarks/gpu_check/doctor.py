"""The `doctor` part: `kernelgym doctor` must exit with 0. Its table and any bug report go to the log."""

import os
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.gpu_check.parts import Check, Settings
from kernelgym.doctor.bug_report import FILE
from kernelgym.doctor.findings import Result


def run(settings: Settings) -> Iterator[Check]:
    command = [sys.executable, "-m", "kernelgym", "doctor", *settings.overrides]
    wide = {"COLUMNS": "400", "PYTHONIOENCODING": "utf-8", "TTY_COMPATIBLE": "0"}
    doctor = subprocess.run(command, env=os.environ | wide, stdout=subprocess.PIPE, encoding="utf-8")
    print(doctor.stdout, FILE.read_text(encoding="utf-8") if FILE.exists() else "")
    yield from read_table(doctor.stdout)
    yield Check("exit code", doctor.returncode == 0, str(doctor.returncode), detail=True)


def read_table(printed: str) -> Iterator[Check]:
    """Make a check of each row of the doctor's table. A row that is only a note is shown but not judged."""
    outcomes: dict[str, bool | None] = {Result.OK: True, Result.FAILED: False, Result.NOTE: None}
    for line in printed.splitlines():
        match [cell.strip() for cell in line.split("│")]:
            case ["", name, result, seconds, found, ""] if result in outcomes:
                yield Check(name, outcomes[result], found, {"seconds": float(seconds)}, detail=result == Result.OK)
