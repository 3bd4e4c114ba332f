"""The calls that a pool makes on its workers and compilers, and the records that those calls carry."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from kernelgym.grader.tool_messages import ToolKind
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

if TYPE_CHECKING:  # these bring torch, which the command line must not wait for
    from kernelgym.backends.base import Mode
    from kernelgym.devices.gpus import Gpu
    from kernelgym.runner.client import Budget
    from kernelgym.tasks.audit import Audit

COUNTS = (  # those that a worker's result may hold
    *("late_builds", "reference_timings", "regraded", "disagreed"),
    *(f"{stage}_seconds" for stage in ("prepare", "compile", "rehearse", "check", "reference", "time")),
)


@dataclass(frozen=True)
class CompileSpec:
    """What a compiler is told about a task: shapes and a target GPU, but no value, seed or answer.

    `base_verdict` has the fields that every verdict on the task shares. If the task could not be prepared, it is the
    `task_error` or `infra_error` that says why, and there is no `target`.
    """

    base_verdict: Verdict
    target: "tuple[Gpu, Mode, bytes] | None" = None
    later: tuple[bytes, ...] = ()  # the dry runs of the task's other workloads

    @property
    def usable(self) -> bool:
        """Whether the task was prepared, so that solutions can be graded on it."""
        return self.base_verdict.status.scored

    def shown(self) -> "CompileSpec":
        """The spec without the hidden workloads, whose sizes a solution could pass on through its build cache."""
        listed = self.base_verdict.workloads
        later = tuple(run for run, result in zip(self.later, listed[1:], strict=True) if not result.hidden)
        verdict = replace(self.base_verdict, workloads=tuple(result for result in listed if not result.hidden))
        return CompileSpec(verdict, self.target, later)


@dataclass(frozen=True)
class BuildArtefacts:
    """A solution's compiled kernels, on their way from a compiler to a worker."""

    artefacts: bytes
    budget: "Budget"  # what compiling has left of the time limits
    containment_gaps: tuple[str, ...]


@dataclass(frozen=True)
class GradeRequest:
    """One solution to grade on one task, or one call of a tool."""

    task: Task
    code: str
    refusal: Verdict | None = None  # the verdict on a reply that has no code to run
    trials: int | None = None  # the most trials to run, if not all
    regrade: bool = False  # if the solution passes those trials, run them all
    built: BuildArtefacts | None = None
    screen: bool = False  # refuse the task if zeros or a copy of an input would pass under `strict`
    timed_workloads: int | None = None  # the most workloads to time, if not all
    tool: ToolKind | None = None  # the work to do in place of grading
    script: str = ""  # for that tool. `code` is then the solution that it may import

    @property
    def runs_code(self) -> bool:
        """Whether any of the policy's code runs."""
        return not self.refusal and self.tool is not ToolKind.PROFILE_REFERENCE

    @property
    def compiles_ahead(self) -> bool:
        """Whether the request should go to a compiler before it goes to a worker."""
        return not (self.built or self.screen or self.tool in (ToolKind.SCRIPT, ToolKind.PROFILE_REFERENCE))

    @property
    def key(self) -> tuple[str, str, int | None, bool, int | None, ToolKind | None]:
        """The cache key. Together with the config, the seed and the model of GPU, it decides the verdict."""
        content = f"\0{self.refusal.feedback}" if self.refusal else self.code
        trials = None if self.refusal else self.trials
        digest = hashlib.sha256(content.encode()).hexdigest()
        return self.task.hash, digest, trials, self.screen, self.timed_workloads, self.tool


@dataclass(frozen=True, kw_only=True)
class ToolVerdict(Verdict):
    """A worker's answer to a tool call. It never leaves the pool, which makes a `ToolResult` of it."""

    seconds: float  # for which the call held the device


@dataclass(frozen=True)
class WorkerResult:
    """A worker's verdict or a compiler's build, with what the pool needs to know about whoever made it."""

    result: Verdict | BuildArtefacts
    counts: Mapping[str, float] = field(default_factory=dict)
    held: frozenset[str] = frozenset()  # the hashes of the tasks that the worker has prepared
    suspect: bool = False  # the worker or its device may be broken


@dataclass(frozen=True)
class ProbeFailure:
    """Why a worker or a compiler failed on input that is known to be good."""

    reason: str
    hardware: bool = False  # an uncorrectable memory or link error, for which no task is to blame


class Worker(Protocol):
    """What a pool needs of anything that grades. `DeviceWorker` implements it."""

    def ping(self) -> str | None:
        """Return the model of the GPU. Raise if the device is broken."""

    def probe(self) -> ProbeFailure | None:
        """Grade a kernel that is known to be right."""

    def prepare(self, task: Task) -> CompileSpec:
        """Prepare a task, and describe it for a compiler."""

    def run_task(self, task: Task) -> Verdict | None:
        """Run the task's own part of grading, without a solution. Return a verdict only if that fails."""

    def audit(self, task: Task) -> "Audit":
        """Find out whether a task can tell right solutions from wrong ones."""

    def judge(self, request: GradeRequest) -> WorkerResult:
        """Grade a solution."""

    def close(self) -> None: ...


class Builder(Protocol):
    """What a pool needs of anything that compiles. `Compiler` implements it."""

    def ping(self) -> str | None:
        """Show that the process is alive."""

    def probe(self) -> ProbeFailure | None:
        """Start a runner."""

    def build(self, spec: CompileSpec, request: GradeRequest) -> WorkerResult:
        """Compile a solution, or give the verdict if it does not compile."""

    def close(self) -> None: ...


def infra_verdict(task: Task, reason: object) -> Verdict:
    """The verdict for a failure of the grader's own, which is never scored."""
    return Verdict(status=Status.INFRA_ERROR, feedback=f"The grader failed: {reason}", task_hash=task.hash)
