"""What the tests of the optional languages share."""

import json
import os
import subprocess
import sys

from kernelgym import Task
from kernelgym.files import EXAMPLE_TASK
from tests.support.helpers import ROOT

TASK = Task.from_file(EXAMPLE_TASK)
OWN = {"launches": 1, "own_build": True}
OWN |= {"made_by": ["KERNEL"], "uses_inputs": True, "right": True, "right_without_kernels": False}
A_LIBRARYS = OWN | {"launches": 0, "own_build": False, "made_by": ["TORCH"], "right_without_kernels": True}


def edited(code, old, new):
    assert old in code
    return code.replace(old, new)


def traced(backend, folder, *solutions):
    """Trace each solution, and then the first again as a library's, from a file outside the runner's folder."""
    (own := folder / "own").mkdir()
    files = [*(own / f"solution_{at}.py" for at in range(len(solutions))), folder / "library.py"]
    for file, code in zip(files, (*solutions, solutions[0]), strict=True):
        file.write_text(code)
    command = [sys.executable, "-m", f"{__package__}.launches", backend, *files]
    ended = subprocess.run(command, cwd=own, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return [json.loads(line) for line in ended.stdout.splitlines() if line.startswith("{")]
