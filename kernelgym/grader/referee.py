"""The worker that owns a device. It runs the task, keeps the answers, and judges solutions one at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TypeVar

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.select import open_device
from kernelgym.devices.torch_errors import as_device_errors, reports_hardware_fault
from kernelgym.errors import DeviceFullError, InfraError, SolutionError, TaskError
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader import feedback, pipeline
from kernelgym.grader.executors import open_executor
from kernelgym.grader.messages import CompileSpec, GradeRequest, ProbeFailure, WorkerResult
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.sizes import Sizes
from kernelgym.grader.stages import Graded
from kernelgym.grader.worker import BaseWorker
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from kernelgym.tasks import Task
from rewards.verdict import OtherShape, Status, Verdict

Result = TypeVar("Result")


class Referee(BaseWorker):
    """The trusted worker that grades on one device. A task's failure, or the grader's, becomes a verdict too."""

    def __init__(
        self,
        config: GraderConfig,
        seed: int,
        index: int = 0,
        device: Device | None = None,
        fork_server: ForkServer | None = None,
    ) -> None:
        self._seed, self.device = seed, device or open_device(config, index)
        super().__init__(config, fork_server)
        self.executor = open_executor(self.device, config, seed, self.fork_server)
        self._example = SourceBundle(config.backend_spec.example)  # it keeps its build cache between probes
        self._has_worked = False

    def judge(self, request: GradeRequest) -> WorkerResult:
        """Grade a solution."""
        with self._lock:
            (timer := self.executor.timer).counts.clear()
            with timer.stage("check"):
                graded = self._guarded(request.task, lambda: self._grade(request))
            graded, counts = Graded(graded) if isinstance(graded, Verdict) else graded, timer.counts.copy()
            if graded.verdict.status is Status.RUNTIME_ERROR:
                self.device.recover_memory()
            verdict = self._unless_our_tools_fail(request.task, graded.verdict, self.probe)
            suspect = graded.suspect or verdict.status is Status.INFRA_ERROR
            return WorkerResult(verdict, counts, self.executor.tasks.hashes(), suspect)

    def prepare(self, task: Task) -> CompileSpec:
        """Prepare a task, and describe it for a compiler."""

        def describe() -> CompileSpec:
            prepared = self.executor.prepare(task)
            verdict = Verdict(status=Status.NO_CODE, checked_size=prepared.checked_size)
            return CompileSpec(self._stamped(verdict, task), self.executor.compile_target(prepared))

        spec = self._guarded(task, describe)
        return spec if isinstance(spec, CompileSpec) else CompileSpec(spec)

    def run_task(self, task: Task) -> Verdict | None:
        """Run the task's own part of grading, without a solution. If the worker dies here, no solution is at fault."""

        def run() -> None:
            self.executor.run_task(self.executor.prepare(task))
            for original, size in self._other_sizes(task):
                with suppress(TaskError, InfraError):  # most solutions never get this far, so only a death counts
                    self.executor.run_task(self.executor.prepare(size.task, original))

        return self._guarded(task, run)

    def ping(self) -> str:
        """Return the model of the GPU. Raise if an earlier job has ruined the CUDA context."""
        if self._has_worked:  # until then there is no context, and a sampler may be measuring the free memory
            self.device.synchronize()
        return self.device.gpu.name

    def probe(self) -> ProbeFailure | None:
        """Run a kernel that is known to be right, and report why if it fails."""
        task = Task.from_file(EXAMPLE_TASK)
        try:
            failure = self._guarded(task, lambda: self.executor.probe(task, self._example))
            reason = failure.feedback if failure else None
        except (SolutionError, RuntimeError) as error:  # some of CUDA's errors have no type of their own
            reason = feedback.tidy(str(error)) or repr(error)
        return ProbeFailure(reason, reports_hardware_fault(reason)) if reason else None

    def _grade(self, request: GradeRequest) -> Graded:
        """Run the pipeline once. If the solution passes, run it on all trials and at other sizes, where asked."""
        gaps = () if request.refusal else self._containment_gaps()  # any warning must come before the solution runs
        gaps += request.built.containment_gaps if request.built else ()
        graded = pipeline.grade(self.executor, request)
        if graded.verdict.correct and request.regrade:
            graded = pipeline.grade(self.executor, request := replace(request, trials=None))
            self.executor.timer.counts["regraded"] += 1
            self.executor.timer.counts["disagreed"] += not graded.verdict.correct
        verdict = graded.verdict
        if verdict.correct and self.config.other_shapes:
            others = tuple(self._grade_other_sizes(request))
            verdict = replace(verdict, other_shapes=others, feedback=feedback.with_others(verdict.feedback, others))
        verdict = replace(verdict, containment_gaps=tuple(dict.fromkeys(gaps)))
        return replace(graded, verdict=self._stamped(verdict, request.task))

    def _grade_other_sizes(self, request: GradeRequest) -> Iterator[OtherShape]:
        for original, size in self._other_sizes(request.task):
            with suppress(TaskError):  # the task is unusable at this size alone
                other = pipeline.grade(self.executor, replace(request, task=size.task), original).verdict
                yield OtherShape(size.input_shapes, other.status, other.speedup, other.feedback)

    def _other_sizes(self, task: Task) -> Iterator[tuple[MetaTask, MetaTask]]:
        """Pairs of the task as it was written and the task at another size."""
        if self.config.other_shapes and (original := self.executor.preparer.meta_task(task)):
            for size in Sizes(original, self.config, self._seed).unseen(self.config.other_shapes):
                yield original, size

    def _guarded(self, task: Task, attempt: Callable[[], Result]) -> Result | Verdict:
        """Return the attempt's result, or the `task_error` or `infra_error` that says why there is none."""
        self._has_worked, shortages = True, count()

        def on_device() -> Result:
            self.device.synchronize()  # raises if an earlier task has ruined the CUDA context
            try:
                result = as_device_errors()(attempt)()
            except DeviceFullError:  # where a solution filled the device, that is a verdict by now
                # After the first shortage this worker restarts, and another program may have freed its memory.
                self.executor.refuse_if_too_large(task, again=next(shortages) > 0)
                raise
            self.device.release_memory()  # a sampler may be next on this GPU
            return result

        try:
            result = self._retrying(task, on_device)
        except TaskError as error:
            result = Verdict(status=Status.TASK_ERROR, feedback=feedback.tidy(f"The task is unusable: {error}"))
        if isinstance(result, Verdict) and result.status is Status.TASK_ERROR:
            self.device.recover_memory()
        return self._stamped(result, task) if isinstance(result, Verdict) else result

    def _stamped(self, verdict: Verdict, task: Task) -> Verdict:
        return replace(
            verdict,
            task_hash=task.hash,
            device=self.device.name,
            gpu=self.device.gpu.name,
            timing_source=self.device.timing_source,
            protocol=self.config.protocol,
            baseline=self.config.baseline,
            dtype=self.config.dtype,
        )

    def _restart(self) -> bool:
        self.executor.forget()
        self.device.recover_memory()
        return super()._restart()
