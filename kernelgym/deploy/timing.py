"""Times a whole model in two states, in turns, so that both see the same drift in the machine's speed."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median

import torch
from scipy.stats import binom

WARM_UP, FEWEST_PAIRS, MOST_PAIRS, SECONDS = 2, 12, 200, 4.0


@dataclass(frozen=True)
class Speedup:
    """The median ratio of two times that were measured in pairs, with its 95% interval."""

    before_ms: float
    after_ms: float
    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x (95% interval {self.low:.2f}x to {self.high:.2f}x)"

    @staticmethod
    def mean(each: Sequence["Speedup"]) -> "Speedup":
        """The geometric mean. Each one's noise is its own, so their errors add in squares."""
        before, after, ratio = (
            geometric_mean(getattr(one, name) for one in each) for name in ("before_ms", "after_ms", "ratio")
        )
        down = math.hypot(*(math.log(one.ratio / one.low) for one in each)) / len(each)
        up = math.hypot(*(math.log(one.high / one.ratio) for one in each)) / len(each)
        return Speedup(before, after, ratio, ratio / math.exp(down), ratio * math.exp(up))


def measure(step: Callable[[], object], set_before: Callable[[], None], set_after: Callable[[], None]) -> Speedup:
    """Time `step` after each of the two functions, which put the model in one state or the other."""
    sides, times = (set_before, set_after), (list[float](), list[float]())
    for prepare in sides * WARM_UP:
        prepare()
        step()
    deadline = time.monotonic() + SECONDS
    while (pairs := len(times[0])) < FEWEST_PAIRS or (pairs < MOST_PAIRS and time.monotonic() < deadline):
        for side in (pairs % 2, 1 - pairs % 2):
            sides[side]()
            times[side].append(_milliseconds(step))
    return paired_speedup(*times)


def paired_speedup(before: Sequence[float], after: Sequence[float]) -> Speedup:
    """The interval comes from the ratios' order alone, so it assumes nothing about the noise."""
    ratios = sorted(one / other for one, other in zip(before, after, strict=True))
    outside = max(int(binom.ppf(0.025, len(ratios), 0.5)) - 1, 0)
    return Speedup(median(before), median(after), median(ratios), ratios[outside], ratios[-1 - outside])


def _milliseconds(step: Callable[[], object]) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    started = time.perf_counter()
    step()
    wait()
    return 1000 * (time.perf_counter() - started)
