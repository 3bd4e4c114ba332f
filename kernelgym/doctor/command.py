"""Runs this copy of `kernelgym` in a new process, whether or not the package is installed."""

import os
import subprocess
import sys

from kernelgym.imports import python_path


def run(*arguments: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-m", "kernelgym", *arguments]
    environment = os.environ | {"PYTHONPATH": python_path()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
