"""The comparison's quick pass may save work, but must never change a result."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import comparison
from kernelgym.grader.correctness import compare
from kernelgym.grader.correctness.compare import Tolerance, agree, blocks, excesses, value_mismatch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
OTHERS = (torch.int64, torch.uint8, torch.bool, torch.complex64)
SHAPES = ((), (0, 3), (1,), (37,), (5, 41), (3, 4, 70))


def every_element(actual, expected, tolerance):
    """In place of `suspect_rows`: the exact test on all of it, as one row."""
    if expected.numel():
        yield [0], torch.cat(list(excesses(actual, expected, tolerance)))[None]


def assert_as_exact(actual, expected, tolerance, row):
    arguments = [actual], [expected], [tolerance]
    with patch.multiple(compare, ROW=row, CPU_CHUNK=100):
        quick = value_mismatch(*arguments), agree(*arguments)
    with patch.object(compare, "suspect_rows", every_element):
        assert quick == (value_mismatch(*arguments), agree(*arguments))


@given(
    dtype=st.sampled_from(FLOATS * 3 + OTHERS),
    shape=st.sampled_from(SHAPES),
    scale=st.sampled_from([1e-40, 1e-20, 1e-6, 1e-2, 1, 300, 6e4, 1e19, 1e38]),
    relative=st.sampled_from([0, 1e-8, 1e-4, 4e-3, 3e-2, 0.5, 3]),
    absolute=st.sampled_from([0, 1e-4, 1e-2, 1, math.inf]),
    reach=st.sampled_from([0, 0.5, 0.99, 1.01, 1.1, 5]),
    outliers=st.sampled_from([0, 0, 2]),
    seed=st.integers(0, 2**31),
)
def test_results_are_those_of_the_exact_test(dtype, shape, scale, relative, absolute, reach, outliers, seed):
    draws, tolerance = torch.Generator().manual_seed(seed), Tolerance(absolute * scale, relative, outliers)

    def uniform():
        return torch.rand(shape, generator=draws, dtype=torch.float64)

    wanted = (uniform() - 0.5) * scale * 10 ** (4 * uniform() - 2)
    allowed = min(tolerance.atol, 1e300) + relative * wanted.abs()
    got = wanted + allowed * reach * (uniform() - 0.5).sign() * (uniform() < 0.1)
    for special in (math.nan, math.inf, -math.inf) if seed % 3 == 0 else ():
        places = uniform() < 0.01
        got[places], wanted[places if seed % 2 else uniform() < 0.01] = special, special
    expected = wanted.to(dtype)
    if seed % 5 < 2 and len(shape) > 1:
        expected = expected.mT.contiguous().mT
    assert_as_exact(got.to(dtype), expected, tolerance, row=16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_square_that_overflows_in_a_gpus_order_clears_nothing(dtype, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "addcmul_", lambda self, a, b, value: self.add_(value * (a * b)))
    actual, expected = torch.tensor([[1e19], [2e19]], dtype=dtype)
    assert not agree([actual], [expected], [Tolerance(1e15, 1e-2)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("atol", [0, 1e-30, 1e-7, 1e-3, 1.1e-3, 1e-2, 3, 250, 1e20])
@pytest.mark.parametrize("rtol", [0, 1e-4, 3e-2])
def test_no_wrong_element_at_the_edge_of_the_tolerance_is_cleared(dtype, atol, rtol):
    draws, kind = torch.Generator().manual_seed(0), torch.finfo(dtype)
    spread, nudge, sign = torch.rand(3, 20_000, generator=draws, dtype=torch.float64)
    expected = (max(atol, kind.tiny) * 10 ** (12 * spread - 4) * (spread > 0.05)).to(dtype)
    allowed = (atol + rtol * expected.double()).clamp(min=kind.tiny * kind.eps)
    actual = (expected + allowed * (1 + 8 * kind.eps * (nudge - 0.5)) * (sign - 0.5).sign()).to(dtype)
    errors, limit = compare.quick_errors(actual, expected, Tolerance(atol, rtol))
    (excess,) = excesses(actual, expected, Tolerance(atol, rtol))
    assert not ((errors.double() <= limit) & (excess > 1)).any()


@pytest.mark.parametrize("dtype", comparison.DTYPES, ids=str)
@pytest.mark.parametrize("layout", comparison.LAYOUTS)
def test_a_passing_comparison_moves_at_most_eight_times_the_output(dtype, layout):
    (exact, graders), _ = comparison.measure(dtype, "strict", layout, (2, 16, 33, 31))
    assert 2 <= graders <= comparison.MOST < 50 < exact


def test_blocks_are_views_in_the_elements_order(monkeypatch):
    monkeypatch.setattr(compare, "CPU_CHUNK", 10)
    x = torch.arange(2 * 7 * 4.0).view(4, 7, 2).permute(2, 1, 0)
    parts = list(blocks(x, x.device))
    assert all(part.numel() <= 10 and part.untyped_storage() is x.untyped_storage() for part in parts)
    assert torch.equal(torch.cat([part.flatten() for part in parts]), x.flatten())


def test_an_error_in_every_element_is_not_reported_as_one():
    expected, tolerances = torch.ones(1000), [Tolerance(0.1)]
    for rest, words in (1.0, "wrong in 1 of 1000"), (1.08, "off in at least 1000 of 1000"):
        actual = torch.full((1000,), rest)
        actual[7] = 1.2
        assert words in value_mismatch([actual], [expected], tolerances)
