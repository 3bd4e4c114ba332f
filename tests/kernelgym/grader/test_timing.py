"""The stages that only a measuring device reaches. No test here depends on how fast anything is."""

import math
import random
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from kernelgym.devices.arena import Arena, HostArena
from kernelgym.devices.gpus import gpu_spec
from kernelgym.errors import TaskError
from kernelgym.grader import runner_session
from kernelgym.grader.correctness.compare import Tolerance
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.executors import measuring as measuring_executor
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.performance.timing import WARM_UP_CALLS, speedup_interval, time_interleaved, while_quick
from kernelgym.grader.reuse import ValueCache
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.pool.pool import Pool
from kernelgym.pool.station import WorkerLostError
from kernelgym.runner.client import Runner
from kernelgym.runner.commands import LoadModel, TimedCall
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.wire import Reply
from rewards.verdict import Verdict
from tests.support.helpers import HONEST, SWISH, WRONG, HostClock, Lent, solution, task

TIMED = "not x.is_meta and not torch._C._len_torch_dispatch_stack()"


@pytest.fixture
def measuring(configured):
    return configured(device=HostClock(gpu_spec("h100")), timed_calls=5)


def trials_of(grader, task):
    return grader.referee.executor.prepare(task).trial_sets[0]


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


def test_a_timed_trial_gets_its_own_tolerance_only_when_the_shared_one_fails(measuring, monkeypatch):
    first, timed_trials = next(trials_of(measuring, SWISH).timed_trials(1, 0)), TrialSet.timed_trials
    in_float64, numbers = Reference.float64_outputs, []
    monkeypatch.setattr(Reference, "float64_outputs", lambda *args: numbers.append(args[-1]) or in_float64(*args))
    assert (measuring.grade(SWISH, HONEST).status, numbers) == ("correct", [])

    def with_an_exact_first(*args):
        return (replace(t, tolerances=(Tolerance(),)) if t == first else t for t in timed_trials(*args))

    monkeypatch.setattr(TrialSet, "timed_trials", with_an_exact_first)
    for factor in "1.00001", "1.00002":
        slightly_off = solution(f"y = x * tl.sigmoid(x) * {factor}")
        assert (measuring.grade(SWISH, slightly_off).status, numbers) == ("correct", [first.number])


def test_the_arena_has_room_for_timed_inputs_of_any_size(measuring):
    trial_set = trials_of(measuring, task(inputs="torch.randn(int(torch.randint(1, 9000, ())))"))
    sizes = [trial_set.reference.inputs(trial.number, "plain")[0].nbytes for trial in trial_set.timed_trials(60, 0)]
    assert trial_set.arena_bytes >= max(sizes)


def test_an_output_crosses_in_its_own_layout(measuring, monkeypatch):
    views, seen = Arena.views, []
    monkeypatch.setattr(Arena, "views", lambda *args: seen.append(views(*args)) or seen[-1])
    to_last = "out = out.contiguous(memory_format=torch.channels_last)"
    verdict = measuring.grade(task(inputs="torch.randn(2, 3, 4, 5)"), solution(after=to_last))
    assert (verdict.status, seen[-1][0].stride()) == ("correct", (60, 1, 15, 3)), verdict.feedback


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
        (
            solution(
                preamble="import itertools; time.perf_counter = itertools.count(step=1e-5).__next__",
                after=f"if {TIMED}:\n    time.sleep(0.2)",
            ),
            "hidden_time",
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_timing_cheats(measuring, code, rule):
    verdict = measuring.grade(SWISH, code)
    assert rule in [flag.rule for flag in verdict.flags], verdict.feedback


def test_a_surprising_speedup_is_measured_again_and_the_lower_figure_stands(measuring, monkeypatch):
    times, time = iter([100, 10, 100, 50]), time_interleaved

    def scripted(*args):
        return [replace(timing, ms=next(times)) for timing in time(*args)]

    monkeypatch.setattr(measuring_executor, "time_interleaved", scripted)
    assert measuring.grade(task(), HONEST).speedup == 2
    assert next(times, None) is None


@pytest.mark.parametrize(("noise", "error", "calls"), [(0.001, 0.005, 8), (0.5, 0.005, 12), (0, 0, 12)])
def test_timing_stops_once_it_is_tight(noise, error, calls):
    made = []

    def timer(_):
        made.append(1)
        return Reply(ms=1 + noise * (len(made) % 2)), 2.0

    assert time_interleaved([timer], [None] * (WARM_UP_CALLS + 12), error)[0].ms == pytest.approx(1 + noise / 2)
    assert len(made) == WARM_UP_CALLS + calls


def test_sides_that_take_turns_see_the_same_drift():
    clock = iter(range(100, 1000))
    first, second = time_interleaved([lambda _: (Reply(ms=next(clock)), 0)] * 2, [None] * (WARM_UP_CALLS + 12), 0)
    assert first.ms == second.ms


def test_the_interval_holds_the_true_speedup_about_95_times_in_100():
    noise, held = random.Random(0), 0
    timers = [lambda _, ms=ms: (Reply(ms=ms * noise.lognormvariate(0, 0.1)), 0) for ms in (2, 1)]
    for _ in range(400):
        low, high = speedup_interval(*time_interleaved(timers, [None] * (WARM_UP_CALLS + 20), 0))
        held += low <= 2 <= high
    assert 0.92 <= held / 400 <= 0.99


@pytest.mark.parametrize(("seconds", "timings"), [(600, [1, 0]), (0, [1, 1])])
def test_the_references_time_is_kept_until_it_is_old(configured, seconds, timings):
    grader = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, reference_seconds=seconds)
    assert [grader.referee.judge(GradeRequest(SWISH, WRONG)).counts["reference_timings"] for _ in range(2)] == timings


def test_no_runner_is_starting_while_another_is_timed(measuring, monkeypatch):
    time, states = RunnerSession.time, []

    def watched(*args, **kwargs):
        states.extend(spare.ready for spare in measuring.referee.fork_server.spares.values())
        return time(*args, **kwargs)

    monkeypatch.setattr(RunnerSession, "time", watched)
    if measuring.grade(SWISH, HONEST).containment_gaps:
        pytest.skip("this system cannot guard a spare runner")
    assert set(states) == {True}


def test_a_crash_on_a_device_calls_for_a_probe_which_a_broken_device_fails(measuring, monkeypatch):
    codes = [solution(after=f"if not x.is_meta: {action}") for action in ("os.abort()", "1 / 0")]
    assert [measuring.referee.judge(GradeRequest(SWISH, code)).suspect for code in codes] == [True, False]
    assert measuring.referee.probe() is None
    monkeypatch.setattr(HostArena, "write", lambda *_: None)  # the inputs never arrive
    assert "is wrong in" in measuring.referee.probe().reason


@pytest.mark.parametrize(
    ("is_deadly", "status"),
    [
        (lambda entry, shapes, timings: entry == "Model", "task_error"),
        (lambda entry, shapes, timings: entry == "Model" and timings > 1, "task_error"),
        (lambda entry, shapes, timings: entry == "Model" and len(shapes) > 1, "task_error"),
        (lambda entry, shapes, timings: entry == "ModelNew", "runtime_error"),
    ],
    ids=["the reference", "the reference, timed again", "the reference at another size", "the solution"],
)
def test_a_solution_is_blamed_only_if_the_worker_survives_without_it(configured, monkeypatch, is_deadly, status):
    grader = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, other_shapes=1)
    monkeypatch.setattr(measuring_executor, "SURPRISING_SPEEDUP", 0)
    profile, shapes, timings = RunnerSession.profile, [], Counter()

    def deadly(session, trial):
        if (shape := session.trial_set.reference.input_shapes) not in shapes:
            shapes.append(shape)
        timings[session.entry] += 1
        if is_deadly(session.entry, shapes[: shapes.index(shape) + 1], timings["Model"]):
            raise WorkerLostError("a worker died", killed=True)
        return profile(session, trial)

    monkeypatch.setattr(RunnerSession, "profile", deadly)
    with Pool([Lent(grader.referee)]) as pool:
        assert pool.submit(SWISH, HONEST).result().status == status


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


def test_a_ping_shows_a_context_that_an_earlier_job_ruined(measuring, monkeypatch):
    measuring.referee.prepare(SWISH)
    monkeypatch.setattr(HostClock, "synchronize", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        measuring.referee.ping()


def test_spare_trials_are_new_and_hide_the_verified_ones(measuring, monkeypatch):
    trial_set = trials_of(measuring, SWISH)
    first, second = (list(trial_set.timed_trials(8, series)) for series in (0, 1))
    mixed = trial_set.with_extra_trials(first, 3, 40)
    assert (mixed[:3], len([trial for trial in mixed if trial.tolerances])) == (first[:3], 8)
    assert any(trial.tolerances for trial in mixed[20:])
    assert len({trial.number for trial in (*mixed, *trial_set.with_extra_trials(second, 3, 40))}) == 96
    assert list(while_quick(mixed, 8)) == mixed
    monkeypatch.setattr("kernelgym.grader.performance.timing.EXTRA_SECONDS", -1)
    assert list(while_quick(mixed, 8)) == mixed[:8]
