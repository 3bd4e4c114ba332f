"""Telling a solution's language from its imports, and refusing a language that is not installed."""

import sys

import pytest

from benchmarks.gpu_check import languages
from benchmarks.gpu_check.parts import Settings, SkippedError
from kernelgym import Grader, UserError, Verdict
from kernelgym.backends.imports import backend_for_code
from kernelgym.backends.registry import BACKENDS
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.grader.parse import read_source
from kernelgym.pool.start import open_pool
from rewards.verdict import Status

EXTRAS = [name for name, spec in BACKENDS.items() if spec.extra]


@pytest.mark.parametrize(
    ("code", "configured", "chosen"),
    [
        *((BACKENDS[name].example, "triton", name) for name in (*EXTRAS, "cuda")),
        (BACKENDS["gluon"].example, "triton", "triton"),
        (BACKENDS["gluon"].example, "cute", "gluon"),
        (BACKENDS["cpp"].example, "cpp", "cpp"),
        ("import triton\ndef f():\n    from helion import language", "triton", "helion"),
        ("import triton\nfrom torch.utils import cpp_extension", "triton", "triton"),
        ("import tilelang, cutlass.cute as cute\n" + BACKENDS["triton"].example, "triton", "triton"),
        ("import triton\n" + BACKENDS["cuda"].example, "triton", "cuda"),
        ("import triton\nfrom tilelang.language import *\ntriton.cdiv(1, 1)", "triton", "tilelang"),
        ("import cutlass, tilelang", "cute", "cute"),
        ("import helion_tools\nfrom . import tilelang\n'import cutlass'", "triton", "triton"),
        ("import tilelang\n(", "cute", "cute"),
    ],
    ids=lambda value: value[:20],
)
def test_the_backend_for_a_solution(code, configured, chosen):
    assert backend_for_code(code, configured) == chosen


def test_code_that_overflows_the_parser_is_still_scored():
    code = f"class ModelNew:\n    x = {'-' * 20_000}1\n"
    assert read_source(languages.TASK, code, "triton").refusal.status is Status.COMPILE_ERROR
    assert backend_for_code(code, "triton") == "triton"


@pytest.mark.parametrize("name", EXTRAS)
def test_a_solution_in_another_language_is_unverified(grader, name):
    verdict = grader.grade(languages.TASK, BACKENDS[name].example)
    assert (verdict.status, f"Set grader.backend={name}." in verdict.feedback) == ("unverified", True)


def test_a_triton_solution_is_sent_to_its_own_backend_unless_helion_grades():
    refusals = [read_source(languages.TASK, BACKENDS["triton"].example, name).refusal for name in EXTRAS]
    assert [one and "Set grader.backend=triton." in one.feedback for one in refusals] == [None, True, True]


@pytest.mark.parametrize("name", EXTRAS)
def test_a_language_that_is_not_installed_is_refused_before_any_grading(monkeypatch, name):
    monkeypatch.setitem(sys.modules, BACKENDS[name].module, None)
    with pytest.raises(UserError, match=f"'{name}' extra"):
        Grader(device="sim", backend=name)
    with pytest.raises(UserError, match=f"'{name}' extra"):
        open_pool(PoolConfig(kind="ray"), GraderConfig(device="sim", backend=name), 0)
    with pytest.raises(SkippedError, match=f"'{name}' extra"):
        next(languages.run(Settings("sim", part=name)))


@pytest.mark.parametrize("name", EXTRAS)
def test_gpu_check_changes_each_example(name):
    assert len({BACKENDS[name].example, *languages.faulty(name).values()}) == 4


def test_gpu_check_wants_full_credit_for_an_honest_kernel():
    def passes(**facts):
        times = {"timing_source": "measured", "speedup": 2.0, "reference_ms": 2.0, "solution_ms": 1.0}
        return languages.judge_honest(Verdict(status=Status.CORRECT, **times, **facts), Settings("cuda")).passed

    shares = [(1.0, 1.0), (0.5, 1.0), (1.0, 0.0)]
    assert [passes(coverage=coverage, time_share=share) for coverage, share in shares] == [True, False, False]
