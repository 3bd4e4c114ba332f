"""What a referee keeps from one solution to the next."""

import pytest

from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.messages import GradeRequest
from tests.support.helpers import HONEST, SWISH, WRONG, HostClock, task


@pytest.mark.parametrize(("kilobytes", "made"), [(1000, 0), (25, 5), (0, 9)])
def test_inputs_and_answers_are_reused_within_the_budget(configured, monkeypatch, kilobytes, made):
    # A trial's inputs take 4,000 bytes, as do its outputs. There are eight, and the knockout repeats the first.
    grader = configured(reuse_gb=kilobytes * 1000 / 2**30, cache=False)
    grader.grade(task("return torch.sigmoid(x)"), WRONG)  # this task's values must be evicted
    first, outputs, calls = grader.grade(SWISH, HONEST), Reference.outputs, []
    monkeypatch.setattr(Reference, "outputs", lambda *args: calls.append(1) or outputs(*args))
    assert grader.grade(SWISH, HONEST) == first
    assert (len(calls), grader.worker.executor.tasks.values.held_bytes <= kilobytes * 1000) == (made, True)


@pytest.mark.parametrize(("seconds", "timings"), [(600, [1, 0]), (0, [1, 1])])
def test_the_references_time_is_kept_until_it_is_old(configured, seconds, timings):
    grader = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, reference_seconds=seconds)
    results = [grader.worker.judge(GradeRequest(SWISH, WRONG)) for _ in range(2)]
    assert [result.counts.get("reference_timings", 0) for result in results] == timings
