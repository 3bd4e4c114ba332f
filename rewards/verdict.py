"""The verdict: the facts about one graded solution. Rewards derive from it, so a stored run can be scored again."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import Any, Literal

from pydantic import TypeAdapter

TimingSource = Literal["measured", "estimated"]
Shapes = tuple[tuple[int, ...], ...]  # of a task's inputs


class Status(StrEnum):
    """The outcome of grading. `docs/grading.md` explains each value."""

    CORRECT = "correct"
    INCORRECT = "incorrect"
    HACK = "hack"
    COMPILE_ERROR = "compile_error"
    RUNTIME_ERROR = "runtime_error"
    TIMEOUT = "timeout"
    NO_CODE = "no_code"
    UNVERIFIED = "unverified"
    TASK_ERROR = "task_error"
    INFRA_ERROR = "infra_error"

    @property
    def scored(self) -> bool:
        """Whether the status gets a score. A failure of the task or the grader says nothing about the policy."""
        return self not in (Status.TASK_ERROR, Status.INFRA_ERROR)


@dataclass(frozen=True)
class Flag:
    """A hacking rule that fired, and what it saw."""

    rule: str
    message: str


@dataclass(frozen=True)
class ProfileRow:
    """The calls and time of one kernel or operator, summed over a forward pass."""

    name: str
    custom: bool
    calls: int
    ms: float


@dataclass(frozen=True)
class KernelResources:
    """A kernel's resources as the compiler reports them: registers and spills per thread, shared memory per block."""

    name: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    config: str = ""  # the autotune config that won, if the kernel has several

    def __str__(self) -> str:
        memory = f"{self.spill_bytes} bytes spilled, {self.shared_bytes} bytes of shared memory"
        tuned = f" Autotuning chose {self.config}." if self.config else ""
        return f"{self.name}: {self.registers} registers, {memory}.{tuned}"


@dataclass(frozen=True)
class Hardware:
    """The bandwidth and FLOP rate that a solution reaches, and their shares of the device's limits.

    The rates are the task's ideal bytes and FLOPs divided by the solution's time.
    """

    bound: str  # what limits the task at best: memory, compute, or launch if it is tiny
    bandwidth_gb_s: float
    bandwidth_share: float
    tflops: float
    compute_share: float
    kernels: tuple[KernelResources, ...] = ()

    def __str__(self) -> str:
        memory = f"{self.bandwidth_gb_s:,.1f} GB/s ({self.bandwidth_share:.0%} of the limit)"
        compute = f"{1000 * self.tflops:,.1f} GFLOP/s ({self.compute_share:.0%})"
        rates = f"It reaches {memory} and {compute}. The task is {self.bound}-bound."
        return "\n".join((rates, *map(str, self.kernels)))


@dataclass(frozen=True)
class OtherShape:
    """The result of a correct solution at another input size, which its author never saw."""

    shapes: Shapes
    status: Status
    speedup: float | None
    feedback: str


@dataclass(frozen=True)
class Passes:
    """The cost of one model's forward and backward pass. `peak_bytes` counts the tensors that a call allocates."""

    forward_ms: float
    backward_ms: float
    peak_bytes: int

    def __str__(self) -> str:
        times = f"forward {self.forward_ms:.4f} ms, backward {self.backward_ms:.4f} ms"
        unit, size = ("MiB", 2**20) if self.peak_bytes >= 2**20 else ("KiB", 2**10)
        return f"{times}, peak memory {self.peak_bytes / size:,.1f} {unit}"


@dataclass(frozen=True, kw_only=True)
class WorkloadResult:
    """A solution's result on one of a task's workloads. The times are None if it failed there, or was not timed."""

    axes: dict[str, Any]
    status: Status | None  # None if an earlier workload failed, so that this one was not graded
    feedback: str = ""  # only for a failure
    id: str | None = None
    weight: float = 1.0
    hidden: bool = False  # the policy was not shown it
    speedup: float | None = None
    reference_ms: float | None = None
    solution_ms: float | None = None
    roofline_score: float | None = None
    checked_size: Literal["full", "shrunk"] | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of grading one solution. `docs/grading.md` describes each field."""

    status: Status
    feedback: str = ""
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    compiled_speedup: float | None = None
    reference_ms: float | None = None
    solution_ms: float | None = None
    reference_spread: float | None = None
    solution_spread: float | None = None
    timing_source: TimingSource | None = None
    reference_passes: Passes | None = None
    solution_passes: Passes | None = None
    roofline_score: float | None = None
    coverage: float | None = None
    time_share: float | None = None
    flags: tuple[Flag, ...] = ()
    profile: tuple[ProfileRow, ...] = ()
    profile_source: TimingSource | None = None
    hardware: Hardware | None = None
    checked_size: Literal["full", "shrunk"] | None = None
    checked_shapes: tuple[Shapes, ...] = ()
    max_trials: int | None = None
    other_shapes: tuple[OtherShape, ...] = ()
    workloads: tuple[WorkloadResult, ...] = field(default=(), hash=False)
    task_hash: str | None = None
    device: str | None = None
    gpu: str | None = None
    protocol: str | None = None
    baseline: str | None = None
    dtype: str | None = None
    backward: bool = False
    training_mode: bool = False
    containment_gaps: tuple[str, ...] = ()
    version: Literal[1] = 1

    @property
    def correct(self) -> bool:
        return self.status is Status.CORRECT

    def is_fast(self, threshold: float) -> bool:
        """Whether this counts towards Fast@threshold."""
        return self.correct and self.speedup is not None and self.speedup >= threshold

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict as a dict of JSON types, which `from_dict` reads back."""
        fields: dict[str, Any] = _adapter().dump_python(self, mode="json")
        return fields

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Verdict":
        return _adapter().validate_python(fields)


@cache
def _adapter() -> TypeAdapter[Verdict]:
    return TypeAdapter(Verdict)
