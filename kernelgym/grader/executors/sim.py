"""Grading without a GPU. Kernels are compiled for one and then interpreted, and times are estimated."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernelgym.backends.base import Launching, Mode
from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.compiler import artefacts_of
from kernelgym.grader.executors import shrunk_check, shrunk_plan
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.executors.shrunk_task import ShrinkingPreparer, ShrunkTask
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.profile import estimated_baseline_ms, estimated_forward_ms
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.runner_session import Choice
from kernelgym.grader.stages import Baseline, Build, Check, Times
from kernelgym.runner.client import START_SECONDS, Budget
from kernelgym.runner.scratch import SourceBundle
from kernelgym.tasks import Task
from rewards.verdict import Status


class SimExecutor(Executor):
    """The executor for `sim`. A task that is too large to interpret is checked at smaller sizes."""

    preparer_type = ShrinkingPreparer

    def compile_mode(self, task: PreparedTask) -> Mode:
        if isinstance(task, ShrunkTask):
            return Mode(Launching.COMPILE_ONLY, shrunk_plan.interpreter_seconds(self.config))
        return super().compile_mode(task)

    def compile(self, task: PreparedTask, request: GradeRequest) -> Build:
        if not isinstance(task, ShrunkTask):
            return super().compile(task, request)
        with self.timer.stage("rehearse"):
            return shrunk_plan.plan(self, task, SourceBundle(request.code, artefacts_of(request.built)))

    def time_reference(self, task: PreparedTask) -> Baseline:
        trace, gpu, wanted = task.reference_trace, self.device.gpu, self.config.baseline
        compiled_ms = estimated_baseline_ms(trace, gpu, "compile") if wanted == "both" else None
        forward_ms = estimated_forward_ms(trace, gpu, wanted) if self.config.backward else None
        return Baseline(estimated_baseline_ms(trace, gpu, wanted), compiled_ms, forward_ms=forward_ms)

    @contextmanager
    def check(self, task: PreparedTask, build: Build, trials: Choice) -> Iterator[Check]:
        shrunk = shrunk_check.check(self, build, trials) if isinstance(build, shrunk_plan.Plan) else None
        with shrunk or super().check(task, build, trials) as check:
            yield check

    def time(self, check: Check, baseline: Baseline) -> Times:
        return Times(baseline, sum(row.ms for row in self.profile(check).rows))

    def smaller_after(self, error: SolutionError, task: PreparedTask, original: MetaTask | None) -> PreparedTask | None:
        if error.status is not Status.TIMEOUT or not error.checked_shapes or isinstance(task, ShrunkTask):
            return None
        assert isinstance(self.preparer, ShrinkingPreparer)
        return self.preparer.shrink_anyway(task.reference.task, original)

    def run_task(self, task: PreparedTask) -> None:
        if isinstance(task, ShrunkTask):
            task.prepare_all()


class CompileOnlyExecutor(SimExecutor):
    """The executor for `sim` and a language that it cannot interpret. A solution that compiles is `unverified`."""

    def compile(self, task: PreparedTask, request: GradeRequest) -> Build:
        gpu, _, dry_run = self.compile_target(task)
        target = gpu, Mode(Launching.COMPILE_ONLY), dry_run
        with self.timer.stage("compile"):
            _, reply = self.runners.compile(target, request.code, artefacts_of(request.built))
        language = self.config.backend_spec.language
        if kernels := feedback.kernels_of(reply.binary):
            reason = "\n".join((f"It compiles for {self.device.gpu.name}.", *map(str, kernels)))
            if reply.dry_run_error:
                reason += f"\nA call without values then failed: {reply.dry_run_error.message}"
        elif reply.dry_run_error:
            reason = f"Before it built a {language} kernel: {reply.dry_run_error.message}"
        else:
            reason = f"It builds no {language} kernel."
        raise SolutionError(Status.UNVERIFIED, reason)

    def probe(self, task: Task, example: SourceBundle) -> None:
        mode, budget = Mode(Launching.COMPILE_ONLY), Budget(START_SECONDS, START_SECONDS)
        with self.runners.dry(self.device.gpu, example, mode, budget) as runner:
            runner.send(self.preparer.forward_only().trial_set(task).reference.dry_run())
