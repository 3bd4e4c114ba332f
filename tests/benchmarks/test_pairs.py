"""The benchmarks of `sim`'s order of two kernels, and of a verdict's time."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.cpu_clock import CpuClock
from benchmarks.pairs import draw_pairs, outcome
from benchmarks.recorded import DLBLAS_OUTPUT, Row, even_passes
from kernelgym import UserError, Verdict
from rewards.verdict import Status
from tests.support.helpers import SWISH


def test_pairs_are_far_apart_share_no_kernel_and_take_the_tasks_in_turn():
    times = {"many": (1, 1.1, 1.2, 5, 6, 7), "one": (1, 2), "close": (1, 1.4), "quick": (0.05, 0.14)}
    rows = [
        Row(f"{name}{ms}", replace(SWISH, name=name), str(ms), "pass", None, ms) for name in times for ms in times[name]
    ]
    assert [faster.task.name for faster, _ in draw_pairs(rows, 2, seed=0)] == ["many", "one"]
    pairs = draw_pairs(rows, 40, seed=0)
    assert len({row.name for pair in pairs for row in pair}) == 2 * len(pairs) == 8
    assert all(slower.kernel_ms >= 1.5 * faster.kernel_ms for faster, slower in pairs)


def test_a_tie_or_a_refusal_is_not_right():
    fast, slow = (Verdict(status=Status.CORRECT, solution_ms=ms) for ms in (1, 2))
    pairs = (fast, slow), (slow, fast), (fast, fast), (fast, Verdict(status=Status.UNVERIFIED))
    assert [outcome(*pair) for pair in pairs] == ["right", "wrong", "wrong", "not judged"]


def test_even_passes_leave_out_odd_tasks_failures_and_repeats(tmp_path):
    (tasks := tmp_path / "KernelBench/level1").mkdir(parents=True)
    for name, checkpoint, program, passed in ("1_a", 0, 0, 1), ("2_b", 0, 1, 1), ("2_b", 1, 1, 1), ("2_b", 1, 2, 0):
        (tasks / f"{name}.py").write_text(SWISH.source)
        folder = tmp_path / DLBLAS_OUTPUT / f"level1_{name}/checkpoints/{checkpoint}/programs"
        folder.mkdir(parents=True, exist_ok=True)
        record = {"code": str(program), "metrics": {"correctness": bool(passed), "runtime_ms": 3}}
        (folder / f"{program}.json").write_text(json.dumps(record))
    assert [(row.task.name, row.solution, row.kernel_ms) for row in even_passes(tmp_path, tmp_path)] == [
        ("2_b", "1", 3)
    ]


def test_the_cpu_clock_counts_a_child_that_nobody_waits_for():
    code = "import os, time\ninput()\nif not os.fork():\n    while time.process_time() < 0.2: pass\n    print()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        try:
            clock = CpuClock(parent.pid)
        except UserError as error:
            pytest.skip(str(error))
        with closing(clock):
            parent.communicate(b"\n")
            assert clock.seconds() > 0.18
