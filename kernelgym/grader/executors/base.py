"""The interface of an executor, with the parts of each stage that all devices share."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.errors import SolutionError
from kernelgym.grader.blame import failing_at
from kernelgym.grader.compiler import artefacts_of
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.custom_rules import FindFlags
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.profile import estimated_forward_ms, estimated_profile, slowest_trace
from kernelgym.grader.prepare import PreparedTask, Preparer
from kernelgym.grader.reuse import ReferenceTimes, TaskCache
from kernelgym.grader.runner_session import Choice, RunnerSession
from kernelgym.grader.runners import CompileTarget, Runners
from kernelgym.grader.stage_timer import StageTimer
from kernelgym.grader.stages import Baseline, Build, Check, Graded, Profile, Times
from kernelgym.runner.client import START_SECONDS, Budget, RunnerSource
from kernelgym.runner.scratch import SourceBundle
from kernelgym.tasks import Task


class Executor(ABC):
    """One device's way to do each stage of `pipeline.py`. A referee chooses its executor once."""

    preparer_type = Preparer
    warm_calls = 0  # untimed calls before each timed one

    def __init__(self, device: Device, config: GraderConfig, seed: int, source: RunnerSource) -> None:
        self.device, self.config, self.protocol = device, config, protocol_for(config)
        self.preparer, self.runners = self.preparer_type(device, config, seed), Runners(source, config)
        self.mode = Mode(Launching.INTERPRET if device.interprets else Launching.NATIVE)
        self.timer = StageTimer()
        self.custom_flags: FindFlags = lambda _: ()  # those of `grader.rules`
        self.tasks, self.reference_times = TaskCache(self.preparer, self.config.reuse_gb * 2**30), ReferenceTimes()

    # The stages, in the pipeline's order.

    def prepare(self, task: Task, original: MetaTask | None = None) -> PreparedTask:
        with self.timer.stage("prepare"):
            return self.tasks.get(task, original)

    def compile(self, task: PreparedTask, request: GradeRequest) -> Build:
        """Compile the solution without a device, unless a compiler has already done so for this size."""
        artefacts = artefacts_of(request.built)
        if request.built and not task.resized:
            return Build(SourceBundle(request.code, artefacts), replace(request.built.budget), artefacts)
        with self.timer.stage("compile"):
            return self.runners.compile(self.compile_target(task), request.code, artefacts)[0]

    @abstractmethod
    def time_reference(self, task: PreparedTask) -> Baseline: ...

    @contextmanager
    def check(self, task: PreparedTask, build: Build, trials: Choice) -> Iterator[Check]:
        """Start the solution's runner, and compare its outputs on the chosen trials."""
        shapes = (task.reference.input_shapes,)
        with failing_at(shapes), self.session(task.trial_sets[0], build.bundle, build.budget) as session:
            traces = session.check(trials)
            yield Check(session, traces, shapes, session.binary, traces[1:])

    @abstractmethod
    def time(self, check: Check, baseline: Baseline) -> Times: ...

    def profile(self, check: Check) -> Profile:
        slowest = slowest_trace(check.full_size_traces, gpu := self.device.gpu)
        forward_ms = estimated_forward_ms(slowest, gpu) if self.config.backward else None
        return Profile(estimated_profile(slowest.ops, gpu), "estimated", forward_ms)

    def survives_knockout(self, check: Check, timed: bool = False) -> bool:
        """Whether the outputs stay right when the solution's kernels are skipped, which shows them to be decoys."""
        applies = "knockout" in self.protocol.checks and any(trace.launches for trace in check.traces)
        return applies and check.session.survives_knockout(timed)

    def is_surprising(self, speedup: float) -> bool:
        """Whether a speedup should be measured again. An estimate would only come out the same."""
        return False

    def confirm(self, check: Check, build: Build, times: Times) -> Times:
        """Measure a surprising speedup again. An estimated one is returned as it is."""
        return times

    def smaller_after(self, error: SolutionError, task: PreparedTask, original: MetaTask | None) -> PreparedTask | None:
        """A smaller form of the task on which to grade again, if the device's own slowness may have caused `error`."""
        return None

    # What a referee needs in order to tell whose fault a failure is.

    def attempt(self, task: PreparedTask, stages: Callable[[], Graded]) -> Graded:
        """Run the stages. A device whose memory a solution can fill may run them twice."""
        return stages()

    def run_task(self, task: PreparedTask) -> None:  # noqa: B027
        """Run the task's own part of the stages after `prepare`, without a solution."""

    def probe(self, task: Task, example: SourceBundle) -> None:
        """Check a solution that is known to be right, on one trial."""
        trial_set = self.preparer.forward_only().trial_set(task)  # the example has no backward pass
        with self.session(trial_set, example, Budget(START_SECONDS, START_SECONDS)) as session:
            session.check(1)

    def may_be_broken_after(self, error: SolutionError) -> bool:
        """Whether the device should be probed before this failure is put down to the solution."""
        return False

    def refuse_if_too_large(self, task: Task, again: bool) -> None:  # noqa: B027
        """Raise `TaskError` if a task that ran out of memory, with no solution, cannot fit on the device."""

    # What the stages share.

    def compile_target(self, task: PreparedTask) -> CompileTarget:
        return self.device.gpu, self.compile_mode(task), pickle.dumps(task.reference.dry_run())

    def compile_mode(self, task: PreparedTask) -> Mode:
        return Mode(Launching.COMPILE_ONLY)

    @contextmanager
    def session(
        self,
        trial_set: TrialSet,
        bundle: SourceBundle,
        budget: Budget,
        mode: Mode | None = None,
        bounded: bool = True,
        device: Device | None = None,
    ) -> Iterator[RunnerSession]:
        """Load a solution in a new runner."""
        entry, values = trial_set.reference.task.solution_class, self.tasks.values
        with self.runners.on_device(
            device or self.device, trial_set.arena_bytes, bundle, mode or self.mode, budget, bounded
        ) as runner:
            yield RunnerSession(runner, trial_set, values, entry, False, self.warm_calls)
