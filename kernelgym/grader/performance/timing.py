"""The loop of timed calls and their statistics, for every device that measures time."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelgym.grader.correctness.trials import Trial
from kernelgym.runner.wire import Reply
from rewards.evidence import Timing

WARM_UP_CALLS = 3
FEWEST_TIMED_CALLS = 8
EXTRA_PER_CALL, EXTRA_SECONDS = 6, 8  # on a shared CPU, one call differs from the next by a fifth
Call = tuple[Reply, float]  # a reply, and its milliseconds by the referee's clock less those for warm calls
Timer = Callable[[Trial], Call]


def time_interleaved(timers: Sequence[Timer], trials: Iterable[Trial], error: float) -> list[Timing]:
    """Call each timer on each trial until every median's relative error is below `error`.

    The timers alternate, so that all see the same drift in the device's speed.
    """
    sides: list[tuple[Timer, list[Call]]] = [(timer, []) for timer in timers]
    for number, trial in enumerate(trials):
        for timer, calls in reversed(sides) if number % 2 else sides:
            call = timer(trial)
            if number >= WARM_UP_CALLS:
                calls.append(call)
        if all(len(calls) >= FEWEST_TIMED_CALLS and _relative_error(_summary(calls)) < error for _, calls in sides):
            break
    return [_summary(calls) for _, calls in sides]


def while_quick(trials: Sequence[Trial], fewest: int) -> Iterator[Trial]:
    """Yield the first `fewest` trials, and then more until `EXTRA_SECONDS` have passed."""
    started = time.monotonic()
    for number, trial in enumerate(trials):
        if number >= fewest and time.monotonic() - started > EXTRA_SECONDS:
            return
        yield trial


def speedup_interval(reference: Timing, solution: Timing) -> tuple[float, float]:
    """A speedup's rough 95% interval. It covers the noise between calls, but not a bias that lasts a timing."""
    speedup = reference.ms / solution.ms
    reach = math.exp(min(2 * math.hypot(_relative_error(reference), _relative_error(solution)), 10))
    return speedup / reach, speedup * reach


def _relative_error(timing: Timing) -> float:
    """The median's relative standard error, roughly.

    For normal noise, the standard error is 0.93 interquartile ranges over the root of the count.
    """
    return timing.spread / math.sqrt(timing.calls)


def _summary(calls: list[Call]) -> Timing:
    low, median, high = statistics.quantiles((reply.ms for reply, _ in calls), n=4, method="inclusive")
    overhead = min(wall_ms - reply.ms for reply, wall_ms in calls)
    launches = frozenset(reply.launches for reply, _ in calls)
    return Timing(median, (high - low) / median if median else 0.0, overhead, launches, len(calls))
