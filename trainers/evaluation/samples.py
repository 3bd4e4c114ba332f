"""An evaluation's samples, one by one: how each ended, and the commonest reasons for failure."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelgym.grader.feedback import reason_in
from kernelgym.tasks.workloads import describe_axes
from rewards.verdict import Status, Verdict, WorkloadResult
from trainers.run.episodes import StoredEpisode

REASON_CHARS = 160
_NUMBER = re.compile(r"(?<![A-Za-z_\d])-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")


@dataclass(frozen=True)
class Sample:
    """One episode's last verdict: a row of `samples.csv`."""

    step: int
    level: int | None
    task: str
    task_hash: str
    sample: int
    file: str | None  # of a ready solution
    turns: int
    status: Status
    speedup: float | None
    compiled_speedup: float | None
    coverage: float | None
    timing_source: str | None
    error: str | None
    workloads: int
    worst_workload: str | None  # the one that failed, or else the one with the least speedup
    forward_ms: float | None
    backward_ms: float | None
    peak_bytes: int | None
    reference_forward_ms: float | None
    reference_backward_ms: float | None
    reference_peak_bytes: int | None


def samples_of(episodes: Sequence[StoredEpisode], step: int, files: Mapping[str, Sequence[str]]) -> Iterator[Sample]:
    """`files` names each task's ready solutions, by its hash."""
    seen = Counter[str]()
    for episode in (episode for episode in episodes if episode.turns):
        number, verdict = seen[episode.task_hash], episode.verdicts[-1]
        seen[episode.task_hash] += 1
        worst, ours, theirs = _worst_workload(verdict), verdict.solution_passes, verdict.reference_passes
        yield Sample(
            step=step,
            level=episode.level,
            task=episode.task,
            task_hash=episode.task_hash,
            sample=number,
            file=files[episode.task_hash][number] if episode.task_hash in files else None,
            turns=len(episode.verdicts),
            status=verdict.status,
            speedup=verdict.speedup,
            compiled_speedup=verdict.compiled_speedup,
            coverage=verdict.coverage,
            timing_source=verdict.timing_source,
            # The verdict's own feedback is for the policy, and gives no reason if the workload is hidden.
            error=None if verdict.correct else reason_in((worst if worst and worst.hidden else verdict).feedback),
            workloads=len(verdict.workloads),
            worst_workload=describe_axes(worst.axes) if worst else None,
            forward_ms=ours.forward_ms if ours else None,
            backward_ms=ours.backward_ms if ours else None,
            peak_bytes=ours.peak_bytes if ours else None,
            reference_forward_ms=theirs.forward_ms if theirs else None,
            reference_backward_ms=theirs.backward_ms if theirs else None,
            reference_peak_bytes=theirs.peak_bytes if theirs else None,
        )


def _worst_workload(verdict: Verdict) -> WorkloadResult | None:
    if not verdict.correct:
        return next((result for result in verdict.workloads if result.status is verdict.status), None)
    timed = [result for result in verdict.workloads if result.speedup is not None]
    return min(timed, key=lambda result: result.speedup or 0, default=None)


def commonest_errors(samples: Sequence[Sample], most: int) -> list[tuple[int, Sample]]:
    """Return the commonest errors, each as a count and an example. Errors that differ only in numbers count as one."""
    alike: dict[tuple[Status, str], list[Sample]] = {}
    for sample in samples:
        if sample.error is not None:
            alike.setdefault((sample.status, _NUMBER.sub("N", sample.error)[:REASON_CHARS]), []).append(sample)
    return [(len(group), group[0]) for group in sorted(alike.values(), key=len, reverse=True)[:most]]
