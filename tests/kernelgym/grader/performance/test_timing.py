"""The statistics of timed calls, on scripted times."""

import random

import pytest

from kernelgym.grader.performance.timing import WARM_UP_CALLS, speedup_interval, time_interleaved
from kernelgym.runner.wire import Reply


@pytest.mark.parametrize(("noise", "error", "calls"), [(0.001, 0.005, 8), (0.5, 0.005, 12), (0, 0, 12)])
def test_timing_stops_once_its_error_is_small(noise, error, calls):
    made = []

    def timer(_):
        made.append(1)
        return Reply(ms=1 + noise * (len(made) % 2)), 2.0

    assert time_interleaved([timer], [None] * (WARM_UP_CALLS + 12), error)[0].ms == pytest.approx(1 + noise / 2)
    assert len(made) == WARM_UP_CALLS + calls


def test_interleaved_sides_see_the_same_drift():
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
