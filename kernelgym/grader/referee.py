"""The referee, which runs a task, keeps its answers, and judges its solutions one at a time."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace

from pydantic import FiniteFloat, NonNegativeInt

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.torch_errors import as_device_errors
from kernelgym.errors import DeviceFullError, InfraError, SolutionError, TaskError
from kernelgym.grader import feedback, pipeline, workloads
from kernelgym.grader.blame import describe_failure
from kernelgym.grader.cache import Recent
from kernelgym.grader.custom_rules import FindFlags
from kernelgym.grader.executors import open_executor
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.reference_profile import reference_profile
from kernelgym.grader.problem_sizes import sizes_of
from kernelgym.grader.reuse import MAX_PREPARED_TASKS
from kernelgym.grader.runners import CompileTarget
from kernelgym.grader.script import run_script
from kernelgym.grader.stages import Graded
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.grader.workloads import Workloads
from kernelgym.runner.client import RunnerSource
from kernelgym.runner.scratch import SourceBundle
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from kernelgym.tasks.audit import Audit, Auditor
from kernelgym.tasks.workloads import at_workload, describe_axes, workloads_of
from rewards.plugins import PluginError
from rewards.verdict import OtherShape, Status, Verdict

# The same in every run. A runner is sent seeds that derive from this one, and could work a small run's seed out of any
# that derived from that.
VISIBLE_SEED = derive_seed("visible inputs")


@dataclass(frozen=True)
class Call:
    """Something that a worker asks of a task's referee."""

    task: Task
    _: KW_ONLY
    is_retry: bool = False  # the worker has restarted since the first try, and holds no other task


class Prepare(Call):
    """Prepare the task, and describe it for a compiler."""


class RunTask(Call):
    """Run the task's own part of grading, without a solution."""


class AuditTask(Call):
    """Audit the task."""


@dataclass(frozen=True)
class Judge(Call):
    """Grade a solution, or do a tool's work."""

    request: GradeRequest


@dataclass(frozen=True)
class Probe(Call):
    """Check a solution that is known to be right. The answer has a verdict only if that fails."""

    example: str


@dataclass(frozen=True)
class Answer:
    """A referee's answer to a call."""

    verdict: Verdict | None = None
    target: CompileTarget | None = None
    later: tuple[bytes, ...] = ()  # the dry runs of the task's other workloads
    audit: Audit | None = None
    failure: str | None = None  # the grader's own
    suspect: bool = False  # the device may be broken
    counts: dict[str, FiniteFloat] = field(default_factory=dict)
    held_bytes: NonNegativeInt | None = None  # in tensors. None after a failure, which may have ruined the CUDA context


class Referee:
    """The trusted side of grading. `isolation/` gives each task's referee a process of its own."""

    def __init__(
        self, config: GraderConfig, seed: int, device: Device, runners: RunnerSource, rules: FindFlags
    ) -> None:
        self.config, self._seed, self.device = config, seed, device
        self.executor = open_executor(device, config, seed, runners)
        # Tools have an executor of their own, which shares no seed, weight or cached value with the one that grades.
        self._visible = open_executor(device, config.model_copy(update={"reuse_gb": 0}), VISIBLE_SEED, runners)
        self._visible.timer = self.executor.timer
        self.executor.custom_flags = self._visible.custom_flags = rules
        self._example: SourceBundle | None = None  # it keeps its build cache between probes
        self._workloads = Recent[Workloads](MAX_PREPARED_TASKS)

    def answer(self, call: Call) -> Answer:
        """Make one try at a call. A task's failure, or the grader's, is an answer too."""
        (timer := self.executor.timer).counts.clear()
        try:
            with timer.stage("check"):
                answer = self._on_device(call)
            answer = replace(answer, held_bytes=self.executor.tasks.held_bytes() + self._visible.tasks.held_bytes())
        except PluginError:
            raise
        except TaskError as error:
            answer = Answer(feedback.unusable_task(error))
        except Exception as error:  # noqa: BLE001 - whatever it is, it is neither the task's nor the solution's
            answer = Answer(failure=describe_failure(error))
        if answer.held_bytes is None or (answer.verdict and answer.verdict.status is Status.RUNTIME_ERROR):
            self.device.recover_memory()
        return replace(answer, counts=dict(timer.counts))

    def _on_device(self, call: Call) -> Answer:
        try:
            with as_device_errors():
                self.device.synchronize()  # raises if an earlier call has ruined the CUDA context
                answer = self._dispatch(call)
        except DeviceFullError:  # where a solution filled the device, that is a verdict by now
            specs = workloads_of(call.task, self.config.shapes)
            for task in [at_workload(call.task, spec) for spec in specs] or [call.task]:
                self.executor.refuse_if_too_large(task, again=call.is_retry)
            raise
        self.device.release_memory()  # a sampler may be next on this GPU
        return answer

    def _dispatch(self, call: Call) -> Answer:
        match call:
            case Judge(request=GradeRequest(tool=ToolKind.PROFILE_REFERENCE)):
                return Answer(self._profile_reference(self._workloads_of(call.task)))
            case Judge(request=request) if request.tool:
                graded = self._run_tool(request)
                return Answer(graded.verdict, suspect=graded.suspect)
            case Judge(request=request):
                if request.screen:
                    listed = self._workloads_of(call.task)
                    self._auditor().screen(listed.tasks[0], listed.prepared(0))
                graded = self._grade(request)
                return Answer(graded.verdict, suspect=graded.suspect)
            case Prepare():
                return self._prepare(self._workloads_of(call.task))
            case Probe():
                return Answer(self._probe(call))
            case AuditTask():
                return Answer(audit=self._auditor().audit(call.task))
        self._run_task(call.task)
        return Answer()

    def _workloads_of(self, task: Task) -> Workloads:
        self._workloads.put(
            task.hash, listed := self._workloads.get(task.hash) or Workloads(self.executor, task, self._seed)
        )
        return listed

    def _prepare(self, listed: Workloads) -> Answer:
        first, *later = (self.executor.compile_target(listed.prepared(place)) for place in range(len(listed.tasks)))
        verdict = Verdict(status=Status.NO_CODE, checked_size=listed.prepared(0).checked_size, workloads=listed.blank)
        return Answer(verdict, first, tuple(dry_run for _, _, dry_run in later))

    def _run_tool(self, request: GradeRequest) -> Graded:
        """Run a policy's code for a tool, on visible inputs and at the workloads that it is shown."""
        if request.refusal:
            return Graded(request.refusal)
        key = request.task.hash, "visible"
        listed = self._workloads.get(key) or Workloads(self._visible, request.task, VISIBLE_SEED, shown_only=True)
        self._workloads.put(key, listed)
        if request.tool is ToolKind.SCRIPT:
            return run_script(self._visible, listed.prepared(0), request)
        return workloads.grade(self._visible, listed, request)

    def _profile_reference(self, listed: Workloads) -> Verdict:
        """Profile the first workload, which is never hidden."""
        text = reference_profile(self.executor, listed.prepared(0))
        heading = [feedback.tidy(f"The first workload: {describe_axes(first.axes)}") for first in listed.blank[:1]]
        return Verdict(status=Status.NO_CODE, feedback="\n".join((*heading, text)))

    def _auditor(self) -> Auditor:
        return Auditor(self.config, self._seed, self.device)

    def _probe(self, call: Probe) -> Verdict | None:
        self._example = self._example or SourceBundle(call.example)
        try:
            self.executor.probe(call.task, self._example)
        except SolutionError as error:
            return Verdict(status=error.status, feedback=feedback.tidy(str(error)) or repr(error))
        return None

    def _run_task(self, task: Task) -> None:
        listed = self._workloads_of(task)
        for place in range(len(listed.tasks)):
            self.executor.run_task(listed.prepared(place))
        for original, size in self._other_sizes(task):
            with suppress(TaskError, InfraError):  # most solutions never get this far, so only a death counts
                self.executor.run_task(self.executor.prepare(size.task, original))

    def _grade(self, request: GradeRequest) -> Graded:
        """Run the pipeline once. If the solution passes, run it on all trials and at other sizes, where asked."""
        listed = self._workloads_of(request.task)
        graded = workloads.grade(self.executor, listed, request)
        if graded.verdict.correct and request.regrade:
            graded = workloads.grade(self.executor, listed, request := replace(request, trials=None))
            self.executor.timer.counts["regraded"] += 1
            self.executor.timer.counts["disagreed"] += not graded.verdict.correct
        verdict = graded.verdict
        if verdict.correct and self.config.other_shapes:
            others = tuple(self._grade_other_sizes(request))
            verdict = replace(verdict, other_shapes=others, feedback=feedback.with_others(verdict.feedback, others))
        return replace(graded, verdict=verdict)

    def _grade_other_sizes(self, request: GradeRequest) -> Iterator[OtherShape]:
        for original, size in self._other_sizes(request.task):
            with suppress(TaskError):  # the task is unusable at this size alone
                other = pipeline.grade(self.executor, replace(request, task=size.task), original).verdict
                yield OtherShape(size.input_shapes, other.status, other.speedup, other.feedback)

    def _other_sizes(self, task: Task) -> Iterator[tuple[MetaTask, MetaTask]]:
        """Pairs of the task as it was written and the task at another size."""
        if self.config.other_shapes and (original := self.executor.preparer.meta_task(task)):
            for size in sizes_of(original, self.config, self._seed).unseen(self.config.other_shapes):
                yield original, size
