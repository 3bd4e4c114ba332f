"""The `timing` part: time kernels against themselves, each time in a new runner. At each size, these must hold:

- PyTorch's code, given as its own solution, has a speedup of 1.
- One Triton kernel, graded several times, always takes the same time.

A clock that stood still would pass both. So at the largest size, twice the work must take twice the time, and the
Triton kernel must move memory at a rate that the card can reach.
"""

from collections.abc import Iterator, Sequence

from benchmarks import tiny
from benchmarks.gpu_check.parts import Check, Settings, within
from benchmarks.gpu_check.verdicts import as_solution, swish, timing_fault, timing_grader
from kernelgym import Task, Verdict

# Each shape, with the factor by which its times may differ. The smallest measures little but Python's launch.
LARGEST = (16384, 16384)
FACTORS = {LARGEST: 1.05, (8192, 8192): 1.1, (32, 60): 1.25}
REPEATS = 3
BANDWIDTH_SHARES = (0.5, 1.0)
_TWICE = """
    def forward(self, x):
        super().forward(x)
        return super().forward(x)
"""


def run(settings: Settings) -> Iterator[Check]:
    with timing_grader(settings) as grader:
        for shape in [LARGEST] if settings.short else FACTORS:
            task = swish(shape)
            yield speedup(f"{task.name}, PyTorch", grader.grade(task, as_solution(task)), 1, FACTORS[shape], settings)
            repeats = [grader.grade(task, tiny.solution(0)) for _ in range(REPEATS)]
            yield agreement(task, repeats, FACTORS[shape], settings)
            if shape == LARGEST:
                twice = grader.grade(task, as_solution(task) + _TWICE)
                yield speedup("twice the work", twice, 0.5, FACTORS[shape], settings)
                yield bandwidth(repeats[0], settings)


def speedup(name: str, verdict: Verdict, expected: float, factor: float, settings: Settings) -> Check:
    if fault := timing_fault(verdict, settings):
        return Check(name, False, fault)
    assert verdict.speedup
    found = f"{verdict.speedup:.3f}x on {verdict.reference_ms:.3g} ms; must be within {factor - 1:.0%} of {expected}x"
    figures = {"speedup": verdict.speedup, "reference_ms": verdict.reference_ms, "solution_ms": verdict.solution_ms}
    return Check(name, within(verdict.speedup / expected, factor), found, figures)


def agreement(task: Task, verdicts: Sequence[Verdict], factor: float, settings: Settings) -> Check:
    name = f"{task.name}, Triton"
    if fault := next(filter(None, (timing_fault(verdict, settings) for verdict in verdicts)), None):
        return Check(name, False, fault)
    times = [verdict.solution_ms or 0.0 for verdict in verdicts]
    found = f"{min(times):.4g} to {max(times):.4g} ms in {len(times)} verdicts; must be within {factor - 1:.0%}"
    return Check(name, within(max(times) / min(times), factor), found, {"solution_ms": times})


def bandwidth(verdict: Verdict, settings: Settings) -> Check:
    if fault := timing_fault(verdict, settings):
        return Check("bandwidth", False, fault)
    assert verdict.hardware
    rate, share, (low, high) = verdict.hardware.bandwidth_gb_s, verdict.hardware.bandwidth_share, BANDWIDTH_SHARES
    found = f"{rate:,.0f} GB/s, {share:.0%} of the card's limit; must be {low:.0%} to {high:.0%}"
    return Check("bandwidth", low <= share <= high, found, {"gb_s": rate, "share": share})
