"""The referee: broken tasks, failing devices, and grading at other sizes."""

import pytest

from kernelgym import Task, Verdict
from kernelgym.devices.sim import Sim
from kernelgym.grader.messages import GradeRequest
from kernelgym.pool.pool import Pool
from kernelgym.runner.fork_client import ForkServer
from tests.support.helpers import HONEST, ROOT, SWISH, solution, task


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (Task("t", "def f(:"), "SyntaxError"),
        (Task("t", "import torch"), "does not define Model"),
        (task("raise SystemExit"), "SystemExit"),
        (task("return None"), "no values"),
        (task("return x + next(calls)", preamble="import itertools; calls = itertools.count()"), "reproducible"),
        (task("return x * 0"), "whatever the input"),
        (task(inputs="lambda: 0"), "cannot be sent"),
    ],
    ids=range(7),
)
def test_a_broken_task_is_never_the_solutions_fault(grader, broken, words):
    for reply in (HONEST, "no code"):
        verdict = grader.grade(broken, reply)
        assert (verdict.status, words in verdict.feedback) == ("task_error", True), verdict.feedback


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("CUDA error: uncorrectable ECC error encountered", "infra_error"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "infra_error"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "infra_error"),
        ("CUDA error: device-side assert triggered", "task_error"),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", "task_error"),
    ],
)
def test_a_failing_device_does_not_make_a_task_unusable(grader, monkeypatch, message, status):
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    assert grader.worker.judge(GradeRequest(task(f"raise RuntimeError({message!r})"), HONEST)).result.status == status


def test_running_a_task_alone_prepares_the_sizes_that_a_solution_reaches(configured):
    grader, large = configured(), task("return x.softmax(1)", inputs="torch.randn(4096, 16384)")
    assert grader.worker.run_task(large) is None
    before = len((prepared := grader.worker.executor.prepare(large)).trial_sets)
    verdict = grader.grade(large, (ROOT / "tests" / "solutions" / "softmax.py").read_text())
    assert (len(verdict.checked_shapes) > 1, len(prepared.trial_sets)) == (True, before), verdict.feedback


def test_other_shapes_are_reported_and_change_no_status(configured):
    grader = configured(other_shapes=2)
    general = grader.grade(SWISH, HONEST)
    assert [(other.status, other.speedup > 1) for other in general.other_shapes] == [("correct", True)] * 2
    fixed = grader.grade(SWISH, solution(before="out = torch.empty(20, 50, device='cuda')"))
    assert (fixed.status, [other.status for other in fixed.other_shapes]) == ("correct", ["incorrect"] * 2)
    assert Verdict.from_dict(fixed.to_dict()) == fixed


@pytest.mark.parametrize(
    "broken",
    ["kernelgym.grader.pipeline.coverage", "kernelgym.grader.parse.extract", "kernelgym.grader.feedback.with_left_out"],
)
def test_any_exception_of_ours_is_an_infra_error(configured, monkeypatch, broken):
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    grader = configured()
    for verdict in (grader.grade(SWISH, HONEST), Pool([grader.worker]).submit(SWISH, HONEST).result()):
        assert (verdict.status, "ZeroDivisionError (test_referee.py" in verdict.feedback) == ("infra_error", True)


@pytest.mark.parametrize(("message", "hardware"), [("uncorrectable ECC error encountered", True), ("unknown", False)])
def test_a_probe_tells_a_hardware_fault_whatever_the_errors_type(configured, monkeypatch, message, hardware):
    def fail(_):
        raise RuntimeError(f"CUDA error: {message}")

    monkeypatch.setattr(Sim, "synchronize", fail)
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    failure = configured().worker.probe()
    assert (failure.reason.endswith(f"CUDA error: {message}"), failure.hardware) == (True, hardware)
