"""Turns the verdicts on a task's workloads into one verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from kernelgym.grader import feedback
from kernelgym.tasks.workloads import describe_axes
from rewards.verdict import Passes, Status, Verdict, WorkloadResult


def failed_at(place: int, verdict: Verdict, results: Sequence[WorkloadResult]) -> Verdict:
    """The verdict on a solution that failed the workload at `place`, given the results so far."""
    listed, failed = list(results), results[place]
    listed[place] = replace(failed, status=verdict.status, feedback=verdict.feedback, checked_size=verdict.checked_size)
    if failed.hidden:  # even the place of a wrong element would tell its size
        words = f"It fails a workload that you were not shown, with the status {verdict.status}. Handle any size."
    else:
        words = f"{verdict.feedback}\nThat was workload {place + 1} of {len(listed)}: {describe_axes(failed.axes)}."
        words += " The earlier ones passed." if place else ""
    return replace(verdict, feedback=feedback.tidy(words), workloads=tuple(listed))


def passed(result: WorkloadResult, verdict: Verdict, timed: bool) -> WorkloadResult:
    """Fill in a workload's result from a correct verdict on it."""
    result = replace(result, status=Status.CORRECT, checked_size=verdict.checked_size)
    names = ("speedup", "reference_ms", "solution_ms", "roofline_score") if timed else ()
    return replace(result, **{name: getattr(verdict, name) for name in names})


def combined(verdicts: Sequence[Verdict], results: Sequence[WorkloadResult]) -> Verdict:
    """The verdict on a solution that passed every workload. Its times are weighted geometric means.

    The profile and the advice are those of the slowest workload that the policy was shown.
    """
    timed = {place: result.weight for place, result in enumerate(results) if result.speedup is not None}
    shares = {place: weight / sum(timed.values()) for place, weight in timed.items()}

    def mean(figure: Callable[[Verdict], float | None]) -> float | None:
        return _geometric_mean([(figure(verdicts[place]), share) for place, share in shares.items()])

    shown = [place for place in shares if not results[place].hidden] or [0]
    slowest = verdicts[at := min(shown, key=lambda place: verdicts[place].speedup or 0)]
    speedup, reference_ms, ms = mean(lambda v: v.speedup), mean(lambda v: v.reference_ms), mean(lambda v: v.solution_ms)
    assert speedup is not None
    return replace(
        slowest,
        feedback=_summary(speedup, results, len(shares), at, slowest),
        speedup=speedup,
        speedup_interval=_interval(speedup, verdicts, shares),
        compiled_speedup=mean(lambda v: v.compiled_speedup),
        reference_ms=reference_ms,
        solution_ms=ms,
        reference_passes=_passes([verdicts[place].reference_passes for place in shares], shares, reference_ms),
        solution_passes=_passes([verdicts[place].solution_passes for place in shares], shares, ms),
        roofline_score=sum(share * (verdicts[place].roofline_score or 0) for place, share in shares.items()),
        coverage=min(verdict.coverage or 0 for verdict in verdicts),
        time_share=min(verdicts[place].time_share or 0 for place in shares),
        checked_size="shrunk" if any(verdict.checked_size == "shrunk" for verdict in verdicts) else "full",
        checked_shapes=tuple(dict.fromkeys(shapes for verdict in verdicts for shapes in verdict.checked_shapes)),
        workloads=tuple(results),
    )


def _summary(speedup: float, results: Sequence[WorkloadResult], timed: int, at: int, slowest: Verdict) -> str:
    where, count = describe_axes(results[at].axes), len(results)
    subject = "Of those shown, it" if any(result.hidden for result in results) else "It"
    if count == 1:
        return feedback.tidy(f"{slowest.feedback}\nThe workload was {where}.")
    over = "all" if timed == count else f"{timed} of them"
    bound = f", where the task is {slowest.hardware.bound}-bound" if slowest.hardware else ""
    return feedback.tidy(
        f"Correct on all {count} workloads. Speedup {speedup:.2f}x, the geometric mean over {over}.\n"
        f"{subject} gains least at {where}{bound}. {slowest.feedback.removeprefix('Correct. ')}"
    )


def _geometric_mean(figures: Sequence[tuple[float | None, float]]) -> float | None:
    if any(figure is None for figure, _ in figures):
        return None
    return math.prod(math.pow(figure or 0, share) for figure, share in figures)


def _interval(speedup: float, verdicts: Sequence[Verdict], shares: Mapping[int, float]) -> tuple[float, float] | None:
    """The mean's interval. Each workload's noise is its own, so their errors add in squares."""
    reaches = []
    for place, share in shares.items():
        if not (interval := verdicts[place].speedup_interval):
            return None
        reaches.append(share * math.log(interval[1] / interval[0]) / 2)
    reach = math.exp(math.hypot(*reaches))
    return speedup / reach, speedup * reach


def _passes(each: Sequence[Passes | None], shares: Mapping[int, float], ms: float | None) -> Passes | None:
    """Divide a mean time between the passes as the workloads do on average, and keep the highest peak."""
    if ms is None or not (known := [passes for passes in each if passes]):
        return None
    parts = [passes.forward_ms / (passes.forward_ms + passes.backward_ms or 1) for passes in known]
    forward = fmean(parts, list(shares.values()))
    return Passes(forward * ms, (1 - forward) * ms, max(passes.peak_bytes for passes in known))
