"""Estimated speedups, coverage and profiles."""

import pytest

from tests.support.helpers import HONEST, SWISH, solution

LAZY = solution("y = tl.sigmoid(x)", after="out = out * x")


def test_a_fused_kernel_beats_a_lazy_one_and_both_are_labelled_estimates(grader):
    fused, lazy = grader.grade(SWISH, HONEST), grader.grade(SWISH, LAZY)
    assert fused.speedup == pytest.approx(2, abs=0.05) == fused.reference_ms / fused.solution_ms
    assert lazy.speedup == pytest.approx(1, abs=0.05)
    assert (fused.coverage, fused.time_share) == (1, 1)
    # The product reads two tensors and writes one; the sigmoid reads and writes one.
    assert lazy.coverage == pytest.approx(2 / 5)
    assert lazy.time_share == pytest.approx(0.5, abs=0.01)
    assert {(row.name, row.custom) for row in lazy.profile} == {("kernel", True), ("mul", False)}
    assert "PyTorch still runs: mul" in lazy.feedback
    assert fused.timing_source == "estimated"
    assert "(estimated)" in fused.feedback


def test_fusing_earns_nothing_against_the_compiled_baseline(configured):
    verdict = configured(baseline="compile").grade(SWISH, HONEST)
    assert (verdict.baseline, verdict.speedup) == ("compile", pytest.approx(1, abs=0.03))
