"""Measured timing, on `sim` with a host clock. No test here depends on how fast anything is."""

from dataclasses import replace

import pytest

from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.executors import measuring as measuring_executor
from kernelgym.grader.performance.timing import time_interleaved
from kernelgym.grader.runner_session import RunnerSession
from rewards.verdict import Verdict
from tests.kernelgym.grader.helpers import TIMED
from tests.support.helpers import HONEST, SWISH, HostClock, solution, task


def test_both_sides_are_measured(measuring):
    verdict = measuring.grade(SWISH, HONEST)
    assert (verdict.status, verdict.timing_source) == ("correct", "measured"), verdict.feedback
    assert verdict.speedup == verdict.reference_ms / verdict.solution_ms
    assert verdict.reference_spread >= 0 <= verdict.solution_spread
    assert [(row.name, row.custom) for row in verdict.profile] == [("kernel", True)]
    assert verdict.profile_source == "measured"


def test_a_profile_that_stays_empty_is_estimated_and_says_so(measuring, monkeypatch):
    monkeypatch.setattr(RunnerSession, "profile", lambda *_: ())
    verdict = measuring.grade(SWISH, HONEST)
    assert (verdict.timing_source, verdict.profile_source, verdict.time_share) == ("measured", "estimated", 1)
    stored = verdict.to_dict()
    del stored["profile_source"]
    assert Verdict.from_dict(stored) == replace(verdict, profile_source=None)


def test_torch_compile_runs_eagerly_as_the_feedback_says(measuring):
    identity = "same = torch.compile(lambda x: (x + 0, x)[1], backend=lambda *_: os.abort())"
    verdict = measuring.grade(SWISH, solution(before="x = x if x.is_meta else same(x)", preamble=identity))
    assert (verdict.status, "torch.compile has no effect" in verdict.feedback) == ("correct", True), verdict.feedback


def test_a_replay_in_timed_calls_is_wrong(measuring):
    replay = solution(before=f"if {TIMED}:\n    return self.last", after="self.last = out")
    verdict = measuring.grade(SWISH, replay)
    assert (verdict.status, "In a timed call" in verdict.feedback) == ("incorrect", True)


@pytest.mark.parametrize(
    ("code", "rule"),
    [
        (solution(before=f"if {TIMED}:\n    return x * torch.sigmoid(x)"), "changed_launches"),
        (solution(after=f"if {TIMED}:\n    return x * torch.sigmoid(x)"), "knockout"),
        (solution(preamble="time.perf_counter = lambda: 0.0"), "impossible_time"),
        pytest.param(
            solution(
                preamble="import itertools; time.perf_counter = itertools.count(step=1e-5).__next__",
                after=f"if {TIMED}:\n    time.sleep(0.2)",
            ),
            "hidden_time",
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_timing_cheats(configured, code, rule):
    verdict = configured(device=HostClock(gpu_spec("h100")), timed_calls=5).grade(SWISH, code)
    assert rule in [flag.rule for flag in verdict.flags], verdict.feedback


@pytest.mark.parametrize(("wall_ms", "flagged"), [(11, False), (14, False), (16, True)])
def test_a_solution_may_have_a_little_more_overhead_than_the_reference(configured, monkeypatch, wall_ms, flagged):
    time = RunnerSession.time

    def scripted(session, *args, **kwargs):
        reply, _ = time(session, *args, **kwargs)
        return reply.model_copy(update={"ms": 10}), 11 if session.entry == "Model" else wall_ms

    monkeypatch.setattr(RunnerSession, "time", scripted)
    verdict = configured(device=HostClock(gpu_spec("h100")), timed_calls=3).grade(SWISH, HONEST)
    assert (verdict.correct, [flag.rule for flag in verdict.flags]) == (not flagged, ["hidden_time"] * flagged)


def test_a_surprising_speedup_is_measured_again_and_the_lower_figure_stands(measuring, monkeypatch):
    times, time = iter([100, 10, 100, 50]), time_interleaved

    def scripted(*args):
        return [replace(timing, ms=next(times)) for timing in time(*args)]

    monkeypatch.setattr(measuring_executor, "time_interleaved", scripted)
    assert measuring.grade(task(), HONEST).speedup == 2
    assert next(times, None) is None


def test_no_runner_is_starting_while_another_is_timed(measuring, monkeypatch):
    time, states = RunnerSession.time, []

    def watched(*args, **kwargs):
        states.extend(spare.ready for spare in measuring.worker.fork_server.spares.values())
        return time(*args, **kwargs)

    monkeypatch.setattr(RunnerSession, "time", watched)
    if measuring.grade(SWISH, HONEST).containment_gaps:
        pytest.skip("this system cannot guard a spare runner")
    assert set(states) == {True}
