"""Running each part in a child process with a time limit, and saving the report after every check."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.parts import MACHINE, MACHINE_EXTRA_SECONDS, MAX_PART_SECONDS, Check, Part, Settings
from benchmarks.gpu_check.report import InputError, Outcome, Report, Result

ROOT = Path(__file__).resolve().parents[2]
REPORT_FILE, LOG_FILE = "gpu-check.json", "gpu-check.log"
POLL_SECONDS = 0.2
LABELS = {"measured": "", "estimated": " (estimate)", "meaningless": " (meaningless)"}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}


class Harness:
    """One run of gpu-check. It writes to the folder `out`, and puts the packages in `site` on each part's path."""

    def __init__(self, settings: Settings, out: Path, site: Path) -> None:
        self.report = Report(settings.device)
        self._settings, self._file, self._log = settings, out / REPORT_FILE, out / LOG_FILE
        paths = os.pathsep.join(filter(None, (str(ROOT), str(site), os.environ.get("PYTHONPATH"))))
        self._environment = os.environ | _OFFLINE | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}

    def run(self, parts: Sequence[Part], machine: Part = MACHINE) -> None:
        """Run the `machine` part and then `parts`. Together they take no longer than the sum of their budgets."""
        deadline = time.monotonic() + machine.seconds
        for check in self._run_part(machine, machine.seconds + MACHINE_EXTRA_SECONDS).checks:
            self.report.machine |= check.figures
        self.report.save(self._file)
        if self.report.machine.get("gpus") == 0:
            raise InputError("PyTorch sees no GPU. `make gpu-check DEVICE=sim` runs the short form, which needs none.")
        for part in parts:
            deadline += part.seconds
            self._run_part(part, min(deadline - time.monotonic(), MAX_PART_SECONDS))

    def _run_part(self, part: Part, limit: float) -> Result:
        _progress(f"{part.name}: started, with {limit:.0f} s")
        began, started, recorded = time.monotonic(), datetime.now(UTC).isoformat(), -1

        def record(events: list[dict[str, Any]], unfinished: str) -> Result:
            label = "" if part.name == MACHINE.name else LABELS[self.report.timing_source]
            checks = tuple(_labelled(Check(**event["check"]), label) for event in events if "check" in event)
            outcome, note = _judge(checks, events[-1] if events else {}, unfinished)
            result = Result(outcome, started, round(time.monotonic() - began, 1), note, checks)
            self.report.parts[part.name] = result
            self.report.save(self._file)
            return result

        with self._started(part, limit) as (process, file):
            while (code := process.poll()) is None and time.monotonic() - began < limit:
                if len(events := _read(file)) > recorded:
                    record(events, "The harness was stopped before this part had finished.")
                    recorded = len(events)
                if events and "check" not in events[-1]:  # the part is done, so do not wait: it may hang on exit
                    break
                time.sleep(POLL_SECONDS)
            unfinished = f"It was stopped after {limit:.0f} s." if code is None else self._exit_reason(code)
            result = record(_read(file), unfinished)
        _progress(f"{part.name}: {result.outcome} after {result.seconds:.0f} s")
        return result

    @contextmanager
    def _started(self, part: Part, limit: float) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
        """Start a part, and yield its process and its file of events.

        On exit the part's process group is killed. The graders' runners end when their grader does.
        """
        settings = json.dumps(asdict(replace(self._settings, machine=self.report.machine, part=part.name)))
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            (events := Path(folder, "events.jsonl")).touch()
            with self._log.open("a", encoding="utf-8") as log:
                print(f"\n===== {part.name} =====", file=log, flush=True)
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.child", part.module, settings, events, str(limit)],
                    env=self._environment,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            try:
                yield process, events
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot die
                    process.wait(2)

    def _exit_reason(self, code: int) -> str:
        if code < 0:
            return f"It crashed: {signal.strsignal(-code)}."
        last_line = self._log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"It ended early, with exit code {code}: {last_line}" if code else "It ended early."


def _judge(checks: Sequence[Check], last_event: dict[str, Any], unfinished: str) -> tuple[Outcome, str]:
    if "skipped" in last_event:
        return Outcome.SKIPPED, last_event["skipped"]
    if "finished" not in last_event:
        return Outcome.FAILED, unfinished
    if not (judged := [check.passed for check in checks if check.passed is not None]):
        return Outcome.FAILED, "It checked nothing."
    return Outcome.PASSED if all(judged) else Outcome.FAILED, ""


def _read(events: Path) -> list[dict[str, Any]]:
    """Read the events, except for a last line that is still being written."""
    return [json.loads(line) for line in events.read_text(encoding="utf-8").split("\n")[:-1]]


def _labelled(check: Check, label: str) -> Check:
    return replace(check, found=check.found + label) if check.figures else check


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
