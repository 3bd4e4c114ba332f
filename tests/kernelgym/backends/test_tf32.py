"""A float32 `tl.dot` has the error that it has on a GPU."""

import numpy as np
import pytest

from kernelgym.backends.triton.numerics import float32_product, to_tf32
from tests.support.helpers import task

PRODUCT = task("return x @ x", "torch.randn(N, N)", "N = 256")


def product(options=""):
    return f"""\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, n):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros([64, 64], tl.float32)
    for k in range(0, n, 64):
        inner = k + tl.arange(0, 64)
        left = tl.load(x + rows[:, None] * n + inner[None, :])
        total += tl.dot(left, tl.load(x + inner[:, None] * n + columns[None, :]), {options})
    tl.store(out + rows[:, None] * n + columns[None, :], total)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[(len(x) // 64,) * 2](x, out, len(x))
        return out
"""


def test_operands_are_truncated_unless_rounding_is_asked_for():
    step = 2.0**-10
    x = np.array([1 + 0.9 * step, -1 - 0.5 * step, 1 + 0.4 * step, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(to_tf32(x), [1, -1, 1, np.inf, np.nan])
    np.testing.assert_array_equal(to_tf32(x, nearest=True), [1 + step, -1 - step, 1, np.inf, np.nan])


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("TF32", 0.0095, 0.0101), ("BF16x3", 2e-5, 2e-4), ("TF32x3", 0, 1e-5), ("BF16x6", 0, 1e-5), ("IEEE", 0, 1e-5)],
)
def test_the_mean_error_of_a_sum_of_256_products(precision, least, most):
    """For TF32, DLBlas's authors recorded 0.0098 on a GPU. Rounding the operands would give 0.0037."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    result = float32_product(a, b, precision)
    assert result.dtype == np.float32
    assert least < np.abs(result - a.astype(np.float64) @ b).mean() < most


@pytest.mark.parametrize("precision", ["TF32x3", "BF16x3", "BF16x6"])
def test_an_infinity_survives_being_split(precision):
    with np.errstate(all="ignore"):
        assert float32_product(np.full((1, 1), np.inf, np.float32), np.ones((1, 1), np.float32), precision) == np.inf


@pytest.mark.parametrize(
    ("options", "status"),
    [("", "incorrect"), ("allow_tf32=False", "correct"), ("input_precision='bf16x3'", "correct")],
)
def test_a_fixed_tolerance_refuses_tf32_in_a_long_sum(configured, options, status):
    verdict = configured(protocol="drkernel").grade(PRODUCT, product(options))
    assert verdict.status == status, verdict.feedback


def test_strict_allows_for_tf32(grader):
    verdict = grader.grade(PRODUCT, product())
    assert verdict.correct, verdict.feedback
