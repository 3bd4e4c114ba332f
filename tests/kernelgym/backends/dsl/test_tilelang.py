"""TileLang: compiled on `sim`, and traced as on a GPU."""

import pytest

from benchmarks.gpu_check.languages import faulty
from kernelgym import Grader
from kernelgym.backends.registry import BACKENDS
from rewards.verdict import Status
from tests.kernelgym.backends.dsl.helpers import A_LIBRARYS, OWN, TASK, edited, traced

pytestmark = pytest.mark.languages
EXAMPLE = BACKENDS["tilelang"].example
# The length of its output is an expression in a size that is known only at the call.
SYMBOLIC = edited(EXAMPLE, "    @T.prim_func", '    rows = T.dynamic("rows")\n    n = rows * 100\n    @T.prim_func')
SYMBOLIC = edited(edited(SYMBOLIC, "a: T.Tensor((n,)", "a: T.Tensor((rows, 100)"), "a[at]", "a[at // 100, at % 100]")
SYMBOLIC = edited(SYMBOLIC, "a.contiguous().view(-1)", "a")
# `tilelang.jit` makes this kernel from a template, once it has seen the tensors.
TEMPLATE = """import tilelang, tilelang.language as T, torch

@tilelang.jit
def add_relu(a, b):
    rows, columns = T.const("rows, columns")
    a: T.Tensor((rows, columns), "float32")
    b: T.Tensor((rows, columns), "float32")
    out = T.empty((rows, columns), "float32")
    with T.Kernel(rows, threads=128) as row:
        for i in T.Parallel(columns):
            out[row, i] = T.max(a[row, i] + b[row, i], 0.0)
    return out

class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return add_relu(a, b)
"""
LARGE_TILE = """as program:
            tile = T.alloc_shared((40960,), dtype)
            T.fill(tile, 1)
            out[0] = tile[program]
"""


@pytest.fixture(scope="module")
def tilelang():
    with Grader(device="sim", backend="tilelang", gpu="l40s") as grader:
        yield grader


def test_a_kernel_that_compiles_is_unverified(tilelang):
    verdict = tilelang.grade(TASK, EXAMPLE)
    assert verdict.status == "unverified"
    assert "It compiles for l40s.\nmain_kernel: " in verdict.feedback
    assert "failed" not in verdict.feedback


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (faulty("tilelang")[Status.COMPILE_ERROR], "at line 14: out[at]"),
        (edited(EXAMPLE, "0.0", 'T.call_extern("float32", "absent")'), 'nvcc: identifier "absent" is undefined'),
        (edited(EXAMPLE, "as program:\n", LARGE_TILE), "163840 bytes of shared memory, and l40s has"),
        (edited(EXAMPLE, "out_idx=[2]", 'out_idx=[2], target="c"'), "takes GPU kernels"),
        (edited(EXAMPLE, "T.Kernel(", "T.Kernel(1, 1, 1, "), "at most three grid sizes"),
    ],
    ids=["name", "nvcc", "shared memory", "host", "grid"],
)
def test_an_error_is_short(tilelang, code, words):
    verdict = tilelang.grade(TASK, code)
    assert (verdict.status, words in verdict.feedback) == ("compile_error", True), verdict.feedback
    assert len(verdict.feedback) < 300


def test_autotuning_stops_at_eight_configs_and_says_why_they_failed(tilelang):
    configs = '@tilelang.autotune(configs=[{"block": block} for block in range(1, 100)])\n@tilelang.jit'
    code = edited(EXAMPLE, "@tilelang.jit", configs)
    code = edited(code, "    return main", "    if 8 < block < 100:\n        __import__('os').abort()\n    return main")
    verdict = tilelang.grade(TASK, edited(code, "out_idx=[2]", 'out_idx=[2], compile_flags=["--absent"]'))
    assert (verdict.status, "--absent" in verdict.feedback) == ("compile_error", True), verdict.feedback


def test_launches_are_traced(tmp_path):
    assert traced("tilelang", tmp_path, TEMPLATE, SYMBOLIC) == [OWN, OWN, A_LIBRARYS]
