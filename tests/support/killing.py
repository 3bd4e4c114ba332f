"""Killing a run, and comparing what it stored. `benchmarks/resume.py` uses these too."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

LINGER_SECONDS = 20


def kill_when(moment: Callable[[], bool], arguments: Sequence[str]) -> list[str]:
    """SIGKILL a `kernelgym` command. Returns the processes that it leaves behind."""
    mark = uuid.uuid4().hex
    command = [sys.executable, "-m", "kernelgym", *arguments]
    family: set[psutil.Process] = set()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"KILLED_RUN": mark}) as run:
        while not moment():
            if run.poll() is not None:
                raise RuntimeError(f"The run ended with {run.returncode} before the moment came.")
            time.sleep(0.02)
        family.update(psutil.Process(run.pid).children(recursive=True))
        run.kill()
    # One that had already lost its parent is found by its environment.
    family.update(p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("KILLED_RUN") == mark)
    deadline = time.monotonic() + LINGER_SECONDS
    while (left := [name for process in family if (name := _living(process))]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def _living(process: psutil.Process) -> str:
    try:
        return "" if process.status() == psutil.STATUS_ZOMBIE else f"{process.pid} {' '.join(process.cmdline())[:100]}"
    except psutil.Error:
        return ""


def lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def timeless(metrics: list[dict[str, float]]) -> list[dict[str, float]]:
    return [{k: v for k, v in line.items() if not k.startswith(("time/", "pool/"))} for line in metrics]
