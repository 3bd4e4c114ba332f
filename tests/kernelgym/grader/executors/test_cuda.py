"""Who is blamed when a GPU is full or broken. A host clock stands in for the GPU."""

import pytest
import torch

from kernelgym.devices.arena import HostArena
from kernelgym.devices.gpus import gpu_spec
from kernelgym.errors import TaskError
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.reuse import ValueCache
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.runner.fork_client import ForkServer
from tests.support.helpers import HONEST, SWISH, WRONG, HostClock, solution


def test_a_crash_on_a_device_calls_for_a_probe_which_a_broken_device_fails(measuring, monkeypatch):
    codes = [solution(after=f"if not x.is_meta: {action}") for action in ("os.abort()", "1 / 0")]
    assert [measuring.worker.judge(GradeRequest(SWISH, code)).suspect for code in codes] == [True, False]
    assert measuring.worker.probe() is None
    monkeypatch.setattr(HostArena, "write", lambda *_: None)  # the inputs never arrive
    assert "is wrong in" in measuring.worker.probe().reason


@pytest.mark.parametrize(
    ("full_beside", "error", "times", "status"),
    [
        ({"ModelNew"}, torch.OutOfMemoryError, 1, "correct"),
        ({"ModelNew"}, torch.OutOfMemoryError, 99, "runtime_error"),
        ({"ModelNew"}, TaskError("unable to find an engine"), 99, "runtime_error"),
        ({"ModelNew", "Model"}, torch.OutOfMemoryError, 99, "infra_error"),
    ],
)
def test_a_solution_is_blamed_for_a_full_device_only_if_the_reference_leaves_room(
    measuring, monkeypatch, full_beside, error, times, status
):
    assert measuring.grade(SWISH, WRONG).status == "incorrect"  # so the reference's time is known
    check, failures = RunnerSession.check, iter(range(times, 0, -1))

    def crowded(session, *count):
        if session.entry in full_beside and next(failures, 0):
            raise error
        return check(session, *count)

    monkeypatch.setattr(RunnerSession, "check", crowded)
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    verdict = measuring.grade(SWISH, HONEST)
    assert (verdict.status, len(verdict.checked_shapes)) == (status, status != "infra_error"), verdict.feedback


def test_a_hidden_input_that_does_not_fit_is_not_blamed_on_the_solution(configured, monkeypatch):
    grader = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, reuse_gb=0)
    inputs = ValueCache.inputs

    def crowded(values, reference, trial):
        if trial.variation == "spiked":
            raise torch.OutOfMemoryError
        return inputs(values, reference, trial)

    monkeypatch.setattr(ValueCache, "inputs", crowded)
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    assert grader.grade(SWISH, HONEST).status == "infra_error"
