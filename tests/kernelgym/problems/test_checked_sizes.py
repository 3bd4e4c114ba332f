"""Honest solutions to problems, for which `sim` must find a size that is a fair test."""

import pytest

from tests.kernelgym.problems.samples import problem, workload

pytestmark = pytest.mark.slow

LOOK_UP = """
import triton
import triton.language as tl

@triton.jit
def look_up(ids, table, y, words, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(y + row * WIDTH + at, tl.load(table + (tl.load(ids + row) & (words - 1)) * WIDTH + at))

def run(ids, table, y):
    look_up[(len(ids),)](ids, table, y, *table.shape)
"""
TABLE = {
    "axes": {
        "rows": {"type": "var"},
        "words": {"type": "const", "value": 2**17},
        "width": {"type": "const", "value": 1024},
    },
    "inputs": {
        "ids": {"shape": ["rows"], "dtype": "int64"},
        "table": {"shape": ["words", "width"], "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "def run(ids, table):\n    return table[ids % len(table)]\n",
}
# The idle terms make it slow enough to need fewer than 16 rows, but not too slow to be checked on 16.
BY_PARTS = """
import triton
import triton.language as tl

@triton.jit
def scale(x, w, y, gain):
    row = tl.program_id(0) * 2048
    for start in range(0, 2048, 8):
        at = start + tl.arange(0, 8)
        tl.store(y + row + at, tl.load(x + row + at) * tl.load(w + at) * gain + 0.0 * at + 0.0 * at)

def run(x, w, gain, y):
    assert x.shape[1] == 2048
    scale[(len(x),)](x, w, y, gain)
"""


@pytest.mark.parametrize(("programs", "correct"), [("len(ids)", True), ("min(len(ids), 1024)", False)])
def test_a_kernel_need_not_read_more_of_a_table_than_the_reference(configured, tmp_path, programs, correct):
    task = problem(tmp_path, [{"axes": {"rows": 8192}}], **TABLE)
    verdict = configured(protocol="sol").grade(task, LOOK_UP.replace("len(ids)", programs))
    assert verdict.correct == correct, verdict.feedback


def test_a_slow_kernel_that_needs_its_const_axes_gets_shorter_var_axes(configured, tmp_path):
    axes = {"rows": {"type": "var"}, "width": {"type": "const", "value": 2048}}
    inputs = {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "norm_weight": {"shape": ["8", "width"], "dtype": "float32"},
        "gain": {"shape": None, "dtype": "float32"},
    }
    reference = "def run(x, norm_weight, gain):\n    return x * norm_weight[0] * gain\n"
    task = problem(tmp_path, [workload(4096)], axes=axes, inputs=inputs, reference=reference)
    verdict = configured(protocol="sol").grade(task, BY_PARTS)
    assert verdict.correct, verdict.feedback
    assert verdict.checked_shapes[0][0][0] < 16
