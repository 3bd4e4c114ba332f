"""Grades a solution on each of a task's workloads, and stops at the first that it fails.

The first workload goes through the whole pipeline, where most wrong solutions end. The others share their runners and
their compiled kernels, and get fewer trials. One that does not pass plainly there goes through the whole pipeline too.
"""

import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from kernelgym.devices.torch_errors import as_device_errors
from kernelgym.errors import DeviceError, KilledError, RunnerFullError, SolutionError, TaskError
from kernelgym.grader import feedback, pipeline
from kernelgym.grader import workload_results as results
from kernelgym.grader.compiler import artefacts_of
from kernelgym.grader.correctness.trials import Trial
from kernelgym.grader.correctness.upstream import UPDATED
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.reuse import MAX_WEIGHT_BYTES
from kernelgym.grader.stages import Baseline, Build, Graded
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.runner.scratch import SourceBundle
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import at_workload, describe_axes, hidden_places, workloads_of
from rewards.verdict import Status, Verdict, WorkloadResult

# A partial tile that is padded with zeros shows in a minimum on positive values, and in a maximum on negative ones.
# An overflow shows on large ones.
ALWAYS = ("plain", "negated", "spiked")
OUTLIER = 1.5  # times the best confirmed speedup, above which a workload's is measured again
_STATE_FAULTS = (Status.INCORRECT, Status.RUNTIME_ERROR)


class Workloads:
    """A task at each of its workloads. The constructor prepares them all, and raises `TaskError` if one is unusable.

    Otherwise only solutions that got as far as a broken workload would go unscored.
    With `shown_only`, the hidden workloads are left out.
    """

    def __init__(self, executor: Executor, task: Task, seed: int, shown_only: bool = False) -> None:
        self._executor, specs = executor, workloads_of(task, executor.config.shapes)
        hidden = hidden_places(task, len(specs), executor.config.hidden_workloads)
        if shown_only:
            specs, hidden = [spec for place, spec in enumerate(specs) if place not in hidden], frozenset()
        self.tasks = [at_workload(task, spec, executor.protocol.follows_workload) for spec in specs] or [task]
        # Only its constants are used, which a solution may have copied.
        self.original: MetaTask | None = executor.preparer.forward_only().meta_task(task) if specs else None
        self.blank = tuple(
            WorkloadResult(axes=spec.axes, status=None, id=spec.id, weight=spec.weight, hidden=place in hidden)
            for place, spec in enumerate(specs)
        )
        self.draws = derive_seed(seed, task.hash, "workloads")
        for place in reversed(range(len(specs))):  # the first is needed most, and so is evicted last
            self.prepared(place)

    def prepared(self, place: int) -> PreparedTask:
        try:
            return self._executor.prepare(self.tasks[place], self.original)
        except TaskError as error:
            if not self.blank:
                raise
            raise type(error)(f"at {describe_axes(self.blank[place].axes)}, {error}") from error

    def timed(self, most: int | None) -> set[int]:
        """The workloads to time. All solutions to a task get the same ones, so that their scores can be compared."""
        places = range(len(self.tasks))
        return set(random.Random(self.draws).sample(places, min(most or len(places), len(places))))


def grade(executor: Executor, workloads: Workloads, request: GradeRequest) -> Graded:
    """Grade a solution on an ordinary task, or on all of a task's workloads."""
    if not workloads.blank:
        return pipeline.grade(executor, request)
    if request.refusal:
        first = pipeline.grade(executor, replace(request, task=workloads.tasks[0]), workloads.original)
        return Graded(replace(first.verdict, workloads=workloads.blank))
    with executor.runners.one_build_cache(SourceBundle(request.code, artefacts_of(request.built))):
        return _Grading(executor, workloads, request).run()


@dataclass
class _Grading:
    """One solution's way through the workloads."""

    executor: Executor
    workloads: Workloads
    request: GradeRequest
    shared: dict[int, Verdict | None] = field(default_factory=dict)  # None where only the whole pipeline can tell
    kernels: set[str] = field(default_factory=set)  # that have had every trial and the knockout
    variations: set[str] = field(default_factory=set)  # that some workload has had
    suspect: bool = False

    def run(self) -> Graded:
        verdicts, listed = list[Verdict](), list(self.workloads.blank)
        only_checks, confirmed = self.request.tool is ToolKind.CHECK, 0.0
        timed = set() if only_checks else self.workloads.timed(self.request.timed_workloads)
        for place in range(len(listed)):
            if place and place not in self.shared:
                self._grade_together(place, timed)
            verdict = self.shared.get(place)
            if not (verdict and verdict.correct) or self._is_outlier(verdict, confirmed):
                graded = self._grade_alone(place)
                if not (verdict := graded.verdict).correct:
                    return replace(graded, verdict=results.failed_at(place, verdict, listed))
                confirmed = max(confirmed, verdict.speedup or 0)
            verdicts.append(verdict)
            listed[place] = results.passed(listed[place], verdict, place in timed)
        if only_checks:
            return Graded(verdicts[0])
        return Graded(replace(results.combined(verdicts, listed), max_trials=self.request.trials))

    def _grade_alone(self, place: int) -> Graded:
        request = replace(self.request, task=self.workloads.tasks[place])
        graded = pipeline.grade(self.executor, request, self.workloads.original)
        self.kernels |= graded.kernels
        self.variations |= graded.variations
        # A shrunk task may differ from the last one in sizes that a solution can fairly take as fixed.
        earlier, shrunk = self.shared.get(place), any(v and v.checked_size == "shrunk" for v in self.shared.values())
        if graded.verdict.correct and earlier and earlier.status in _STATE_FAULTS and not shrunk:
            note = "It fails only after other workloads in the same process, so it keeps state or has a race."
            return Graded(replace(earlier, feedback=f"{earlier.feedback}\n{note}"), self.suspect)
        return graded

    def _grade_together(self, first: int, timed: set[int]) -> None:
        """Grade workloads from `first` on in shared runners, up to one that does not pass there."""
        executor, self.shared[first] = self.executor, None
        tasks = self._next_tasks(first)
        builds = dict(self._compile(tasks))
        # As in the pipeline, references are timed before the solution is alive.
        baselines = {
            place: executor.time_reference(tasks[place]) for place in builds if place in timed and place >= first
        }
        room = max((size.arena_bytes for place in builds for size in tasks[place].trial_sets), default=0)
        # A device that fills or fails is dealt with when the workload is graded alone.
        with (
            suppress(KilledError, SolutionError, DeviceError, TaskError),
            executor.runners.shared(room),
            as_device_errors(),
        ):
            for place, build in builds.items():
                if place < first:  # one call, after which the solution may have kept something of that size
                    with executor.check(tasks[place], build, 1):
                        continue
                self.shared[place] = None
                self.shared[place] = verdict = self._check(tasks[place], build, baselines.get(place))
                if not (verdict and verdict.correct):
                    return

    def _next_tasks(self, first: int) -> dict[int, PreparedTask]:
        """The workload before `first` unless it is shrunk, and as many from `first` on as the cache has room for."""
        before = self.workloads.prepared(first - 1)
        tasks, held = {first - 1: before} if before.checked_size == "full" else {}, 0
        for place in range(first, len(self.workloads.tasks)):
            tasks[place] = self.workloads.prepared(place)
            if (held := held + tasks[place].weight_bytes) > MAX_WEIGHT_BYTES:
                break
        return tasks

    def _compile(self, tasks: dict[int, PreparedTask]) -> Iterator[tuple[int, Build]]:
        with self.executor.runners.shared(), suppress(SolutionError, KilledError):
            for place, task in tasks.items():
                yield place, self.executor.compile(task, replace(self.request, built=None))

    def _check(self, task: PreparedTask, build: Build, baseline: Baseline | None) -> Verdict | None:
        """Run the stages that need no new runner. Return None if the solution has a kernel that is new here."""
        try:
            graded = pipeline.run_shared_stages(self.executor, task, build, baseline, self._choose)
        except RunnerFullError:
            return None
        except SolutionError as error:
            graded = Graded(feedback.failure_verdict(error, self.request.code))
            self.suspect |= self.executor.may_be_broken_after(error)
        verdict = replace(graded.verdict, checked_size=task.checked_size)
        return feedback.with_notes(verdict, self.request.code) if graded.kernels <= self.kernels else None

    def _choose(self, trials: list[Trial]) -> list[Trial]:
        """Choose the usual trials, each kind that is new at this size, and one more at random."""
        if self.request.trials:
            return trials[: min(self.request.trials, len(ALWAYS))]
        first = {trial.variation: trial for trial in reversed(trials)}
        chosen = {trials[0], *(trial for kind, trial in first.items() if kind in ALWAYS or kind not in self.variations)}
        others = [trial for trial in trials if trial not in chosen]
        updated = [trial for trial in others if self.executor.config.backward and trial.variation in UPDATED]
        self.variations.update(first)
        draws = random.Random(derive_seed(self.workloads.draws, len(self.shared)))
        chosen.update(draws.sample(updated or others, min(1, len(others))))
        return [trial for trial in trials if trial in chosen]

    def _is_outlier(self, verdict: Verdict, confirmed: float) -> bool:
        return self.executor.is_surprising(verdict.speedup or 0) and (verdict.speedup or 0) > OUTLIER * confirmed
