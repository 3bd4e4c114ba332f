"""The `cost` part: measure how long a verdict holds the GPU. A pool must beat a new process for each verdict.

The pool grades a group of distinct kernels under `strict`, and is also charged for preparing the task and timing its
reference. The new process, which `new_process.py` describes, holds the GPU from its start to its end.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import tiny
from benchmarks.gpu_check.parts import Check, Settings
from benchmarks.gpu_check.verdicts import swish, timing_fault
from kernelgym import Task
from kernelgym.cli.arguments import grading_config
from kernelgym.config import PoolConfig
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool

# Each shape, with the number of new processes. Input and output of the larger take 4 GiB, the median of Level 1.
SHAPES, SHORT_FORM_SHAPES = {(4096, 4096): 2, (8192, 65536): 1}, {(32, 60): 1}
GROUP = 4


def run(settings: Settings) -> Iterator[Check]:
    with open_pool(PoolConfig(kind="local", workers=1), grading_config(settings.overrides).grader, 0) as pool:
        pool.submit(tiny.TASK, tiny.solution(0)).result()  # a pool starts once in a run, so that is not counted
        for shape, processes in (SHORT_FORM_SHAPES if settings.short else SHAPES).items():
            yield _compare(pool, swish(shape), processes, settings)


def _compare(pool: BasePool, task: Task, processes: int, settings: Settings) -> Check:
    pool.metrics()  # resets the counts
    verdicts = [future.result() for future in [pool.submit(task, tiny.solution(1 + n)) for n in range(GROUP)]]
    metrics = pool.metrics()
    if fault := next(filter(None, (timing_fault(verdict, settings) for verdict in verdicts)), None):
        return Check(task.name, False, fault)
    ours = metrics["device_seconds"] / GROUP
    theirs = statistics.fmean(new_process(task, tiny.solution(1 + n), settings) for n in range(processes))
    found = f"{ours:.2f} s a verdict, and {theirs:.1f} s in a new process: {theirs / ours:.1f}x; must be over 1x"
    stages = {name: seconds for name, seconds in metrics.items() if name.endswith("_seconds")}
    return Check(task.name, ours < theirs, found, {"pool_seconds": ours, "process_seconds": theirs, "group": stages})


def new_process(task: Task, solution: str, settings: Settings) -> float:
    """Return the seconds that one verdict takes in a new process. With no GPU, Triton's interpreter runs the kernel."""
    command = [sys.executable, "-m", f"{__package__}.new_process", "cpu" if settings.short else "cuda"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.py").write_text(task.source)
        Path(folder, "solution.py").write_text(solution)
        environment = os.environ | {"TRITON_CACHE_DIR": str(Path("triton-cache").absolute())}
        environment["TRITON_INTERPRET"] = str(int(settings.short))
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True)
        return time.perf_counter() - started
