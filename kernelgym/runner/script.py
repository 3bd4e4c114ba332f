"""Runs a scratch script inside a runner, as `python script.py` would, beside the task's and the solution's modules."""

import io
import os
import random
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from kernelgym.devices.cuda_shim import CudaShim
from kernelgym.devices.meta import META, ValueGuesser
from kernelgym.runner import linux, script_timing
from kernelgym.runner.commands import RunScript
from kernelgym.runner.scratch import SOURCE_FILE
from kernelgym.runner.structures import tensors_of

SCRIPT_FILE, TASK_FILE = "script.py", "task.py"
MAX_FRAMES = MAX_SHAPES = 8
TIMED = b"\0timed\0"  # goes with the output, so that it outlives a script that crashes or hangs
NOT_SIMULATED = "This GPU is simulated, and lacks that feature."
MAX_INPUT_ELEMENTS = 2**22  # one launch over that many keeps the interpreter for about ten seconds


def run(command: RunScript, scratch: Path, output_fd: int) -> None:
    """Run the script, with all that it prints going to `output_fd`. This raises whatever the script does."""
    _print_to(output_fd)
    guard = f"\n\nimport {__name__} as _script\nget_inputs = _script.refusing_large(get_inputs, {command.advice!r})\n"
    (scratch / TASK_FILE).write_text(command.task + (guard if command.advice else ""), encoding="utf-8")
    (path := scratch / SCRIPT_FILE).write_text(command.script, encoding="utf-8")
    if not (scratch / SOURCE_FILE).read_bytes().strip():
        (scratch / SOURCE_FILE).unlink()
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = str(path)
    sys.argv[:], sys.path[:0] = [SCRIPT_FILE], [str(scratch)]
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    try:
        exec(compile(command.script, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        linux.flush_c_streams()


def report_times(scratch: Path, output_fd: int) -> None:
    """Write `TIMED` to the script's output when it first takes a time."""

    @cache
    def report() -> None:
        with suppress(OSError):
            os.write(output_fd, TIMED)

    script_timing.watch(scratch, report)


def own_traceback(error: BaseException, scratch: Path, kernel_line: tuple[str, int] | None) -> str:
    """The frames of an error that are in the script, the solution or the task, and then a kernel's line, if any."""
    files = {str(scratch / name) for name in (SCRIPT_FILE, SOURCE_FILE, TASK_FILE)}
    places = [(at.filename, at.lineno, at.name) for at in traceback.extract_tb(error.__traceback__)]
    if kernel_line:
        places.append((str(scratch / kernel_line[0]), kernel_line[1], "a kernel"))
    if isinstance(error, SyntaxError):
        places.append((str(error.filename), error.lineno, "<module>"))
    own = [traceback.FrameSummary(*place) for place in dict.fromkeys(places) if place[0] in files][-MAX_FRAMES:]
    lines = (f'  File "{Path(at.filename).name}", line {at.lineno}, in {at.name}\n    {at.line:.120}\n' for at in own)
    return "Traceback (most recent call last):\n" + "".join(lines) if own else ""


def refusing_large(get_inputs: Callable[[], Any], advice: str) -> Callable[[], Any]:
    """Wrap a task's `get_inputs`, so that it gives advice in place of inputs that are too large to simulate."""

    def guarded() -> Any:
        with ValueGuesser(), META, CudaShim(META):
            tensors = list(tensors_of(get_inputs()))
        if (elements := sum(tensor.numel() for tensor in tensors)) > MAX_INPUT_ELEMENTS:
            shapes = [f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors[:MAX_SHAPES]]
            made = f"{', '.join(shapes)}{', ...' * (len(tensors) > MAX_SHAPES)}: {elements:,} elements"
            raise MemoryError(f"get_inputs() would make {made}, too many for a simulated GPU. {advice}")
        return get_inputs()

    return guarded


def _print_to(output_fd: int) -> None:
    """Nothing is buffered, since the process may be killed at any time."""
    for name, fd in ("stdout", 1), ("stderr", 2):
        os.dup2(output_fd, fd)
        raw = io.FileIO(fd, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
