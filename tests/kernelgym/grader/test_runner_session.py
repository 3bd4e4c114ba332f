"""Calls on a model in a runner: warm calls, the referee's clock, and the layout of outputs."""

import math
from unittest.mock import Mock

import pytest

from kernelgym.devices.arena import Arena
from kernelgym.grader import runner_session
from kernelgym.grader.executors import measuring as measuring_executor
from kernelgym.grader.reuse import ValueCache
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.runner.client import Runner
from kernelgym.runner.commands import LoadModel, TimedCall
from kernelgym.runner.wire import Reply
from tests.kernelgym.grader.helpers import TIMED, trials_of
from tests.support.helpers import HONEST, SWISH, solution, task


@pytest.fixture
def warm_calls(monkeypatch):
    """How many warm calls each timed command to the last runner asked for."""
    call, sent = Runner.call, []

    def noting(runner, command):
        if isinstance(command, LoadModel):
            sent.clear()
        elif isinstance(command, TimedCall):
            sent.append(command.warm_calls)
        return call(runner, command)

    monkeypatch.setattr(Runner, "call", noting)
    monkeypatch.setattr(measuring_executor, "SURPRISING_SPEEDUP", math.inf)
    monkeypatch.setattr(runner_session, "LONG_CALL_MS", 1e9)
    return sent


def test_each_timed_call_follows_two_on_the_values_of_the_one_before(measuring, warm_calls):
    history = f"""
    if {TIMED}:
        seen.append(float(x.sum()))
        assert len(seen) < 10, [len(list(same)) for _, same in itertools.groupby(seen)]
    """
    verdict = measuring.grade(SWISH, solution(before=history, preamble="import itertools; seen = []"))
    assert "AssertionError: [3, 3, 3, 1]" in verdict.feedback
    assert warm_calls == [0, 2, 2, 2]


def test_an_answer_kept_from_a_warm_call_is_wrong(measuring, warm_calls):
    recall = f"if {TIMED} and next(calls) == 3:\n    return self.last"
    replay = solution(before=recall, after="self.last = out", preamble="calls = iter(range(999))")
    verdict = measuring.grade(SWISH, replay)
    assert (verdict.status, "In a timed call" in verdict.feedback) == ("incorrect", True)
    assert warm_calls == [0, 2]


@pytest.mark.parametrize(
    ("forward", "long_ms"), [("return x.mul_(torch.sigmoid(x))", 1e9), ("return x * x.sigmoid()", 0)]
)
def test_there_are_no_warm_calls_on_spoilt_inputs_or_for_a_long_call(
    measuring, warm_calls, monkeypatch, forward, long_ms
):
    monkeypatch.setattr(runner_session, "LONG_CALL_MS", long_ms)
    assert measuring.grade(task(forward), HONEST).correct
    assert set(warm_calls) == {0}


def test_warm_calls_draw_none_of_the_timed_calls_random_numbers(measuring, warm_calls):
    noisy = task("return x * torch.sigmoid(x) + torch.rand_like(x)")
    verdict = measuring.grade(noisy, solution(after="out = out + torch.rand_like(x)"))
    assert (verdict.status, warm_calls[1]) == ("correct", 2), verdict.feedback


@pytest.mark.parametrize(("claimed", "allowed"), [(0.25, 0.5), (0.5, 1), (50, 1)])
def test_the_referees_clock_allows_warm_calls_only_the_time_of_the_quickest_call(measuring, claimed, allowed):
    runner = Mock(wall_ms=100, call=Mock(side_effect=[Reply(), Reply(ms=0.5), Reply(ms=claimed)]))
    trial = (trial_set := trials_of(measuring, SWISH)).trials[0]
    session = RunnerSession(runner, trial_set, ValueCache(), "ModelNew", compiled=False, warm_calls=2)
    assert [session.time(trial, verify=False)[1] for _ in range(2)] == [100, 100 - allowed]


def test_an_output_crosses_in_its_own_layout(measuring, monkeypatch):
    views, seen = Arena.views, []
    monkeypatch.setattr(Arena, "views", lambda *args: seen.append(views(*args)) or seen[-1])
    to_last = "out = out.contiguous(memory_format=torch.channels_last)"
    verdict = measuring.grade(task(inputs="torch.randn(2, 3, 4, 5)"), solution(after=to_last))
    assert (verdict.status, seen[-1][0].stride()) == ("correct", (60, 1, 15, 3)), verdict.feedback
