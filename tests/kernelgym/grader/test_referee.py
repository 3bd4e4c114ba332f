"""The referee: broken tasks, failing devices, and grading at other sizes."""

import pytest

from kernelgym import Task, Verdict
from kernelgym.devices.sim import Sim
from kernelgym.grader.messages import GradeRequest, ProbeFailure
from kernelgym.runner.fork_client import ForkServer
from tests.support.helpers import HONEST, ROOT, SWISH, HostClock, solution, task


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
    assert grader.referee.judge(GradeRequest(task(f"raise RuntimeError({message!r})"), HONEST)).result.status == status


def test_running_a_task_alone_prepares_the_sizes_that_a_solution_reaches(configured):
    grader, large = configured(), task("return x.softmax(1)", inputs="torch.randn(4096, 16384)")
    assert grader.referee.run_task(large) is None
    before = len((prepared := grader.referee.executor.prepare(large)).trial_sets)
    verdict = grader.grade(large, (ROOT / "tests" / "solutions" / "softmax.py").read_text())
    assert (len(verdict.checked_shapes) > 1, len(prepared.trial_sets)) == (True, before), verdict.feedback


def test_other_shapes_are_reported_and_change_no_status(configured):
    grader = configured(other_shapes=2)
    general = grader.grade(SWISH, HONEST)
    assert [(other.status, other.speedup > 1) for other in general.other_shapes] == [("correct", True)] * 2
    fixed = grader.grade(SWISH, solution(before="out = torch.empty(20, 50, device='cuda')"))
    assert (fixed.status, [other.status for other in fixed.other_shapes]) == ("correct", ["incorrect"] * 2)
    assert Verdict.from_dict(fixed.to_dict()) == fixed


def test_a_ping_shows_a_context_that_an_earlier_job_ruined(measuring, monkeypatch):
    measuring.referee.prepare(SWISH)
    monkeypatch.setattr(HostClock, "synchronize", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        measuring.referee.ping()


@pytest.mark.parametrize(("message", "hardware"), [("uncorrectable ECC error encountered", True), ("unknown", False)])
def test_a_probe_tells_a_hardware_fault_whatever_the_errors_type(configured, monkeypatch, message, hardware):
    def fail(_):
        raise RuntimeError(f"CUDA error: {message}")

    monkeypatch.setattr(Sim, "synchronize", fail)
    assert configured().referee.probe() == ProbeFailure(f"CUDA error: {message}", hardware)
