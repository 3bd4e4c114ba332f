"""The requests and results of the research release's protocol, and a verdict in its terms."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, field_validator

from rewards.verdict import Status, Verdict

Progress = Literal["processing", "completed", "failed", "timeout", "cancelled"]
Code = Annotated[str, Field(min_length=10, max_length=100_000)]
Id = Annotated[str, Field(min_length=1, max_length=100)]
_UNUSED = "Checked, but the service's own `grader.*` settings apply."
_CRASHES = ("Runtime error. The process ", "Runtime error. It brought down ")
_BASELINES = {"": None, "pytorch": "pytorch"} | dict.fromkeys(
    ("torch_compile", "torch-compile", "compile"), "torch_compile"
)
# The release completes a job whose code ran, however badly. Its client shows a model the message of either.
_ENDINGS: dict[Status, tuple[Progress, str | None]] = {
    Status.CORRECT: ("completed", None),
    Status.INCORRECT: ("completed", "CORRECTNESS_ERROR"),
    Status.HACK: ("completed", "CORRECTNESS_ERROR"),
    Status.RUNTIME_ERROR: ("completed", "RUNTIME_ERROR"),
    Status.COMPILE_ERROR: ("failed", "COMPILATION_ERROR"),
    Status.NO_CODE: ("failed", "VALIDATION_ERROR"),
    Status.TASK_ERROR: ("failed", "VALIDATION_ERROR"),
    Status.UNVERIFIED: ("failed", "RESOURCE_ERROR"),
    Status.TIMEOUT: ("timeout", "TIMEOUT_ERROR"),
}
_NOT_COMPILED = (Status.COMPILE_ERROR, Status.NO_CODE, Status.TASK_ERROR)


class Evaluation(BaseModel):
    """A request to grade one kernel. Fields that are not listed here are ignored."""

    task_id: Id
    reference_code: Code
    kernel_code: Code
    entry_point: str = Field("Model", pattern=r"^[^\d\W]\w*$", max_length=100)
    backend: str | None = Field(None, max_length=100, description="It must be the service's `grader.backend`.")
    reference_backend: Literal["pytorch", "torch_compile"] | None = None
    is_valid: bool | None = Field(None, description="Whether this is evaluation, and not training.")
    force_refresh: bool = Field(False, description="Replace the result that is stored under this id.")
    num_correct_trials: int = Field(5, ge=1, le=20, description=_UNUSED)
    num_perf_trials: int = Field(100, ge=1, le=1000, description=_UNUSED)
    timeout: int = Field(300, ge=10, le=3600, description=_UNUSED)

    @field_validator("reference_backend", mode="before")
    @classmethod
    def _in_one_spelling(cls, name: object) -> object:
        return _BASELINES.get(name.lower(), name) if isinstance(name, str) else name


class Batch(BaseModel):
    """A request to grade several kernels."""

    batch_id: Id
    tasks: list[Evaluation] = Field(min_length=1, max_length=100)


class Metadata(BaseModel):
    """The verdict's own status, and the figures from its profile."""

    verdict: Status | None = None
    timing_source: str | None = None
    profile_source: str | None = None
    gpu_name: str | None = None
    num_custom_kernels: int = 0
    num_total_kernels: int = 0
    custom_kernel_cuda_time_in_profiling_us: float = 0
    total_kernel_run_time_in_profiling_us: float = 0


class JobStatus(BaseModel):
    """How far a job has come."""

    task_id: str
    status: Progress
    error_message: str | None = None


class Result(JobStatus):
    """A job's status and, once it has one, its verdict in the release's fields."""

    compiled: bool = False
    correctness: bool = False
    decoy_kernel: bool = False
    speedup: float = Field(0, description="0 unless it is correct.")
    reference_runtime: float = Field(-1, description="Milliseconds, or -1.")
    kernel_runtime: float = Field(-1, description="Milliseconds, or -1.")
    error_code: str | None = None
    metadata: Metadata = Metadata()

    @classmethod
    def of(cls, task_id: str, verdict: Verdict, over_compiled: bool) -> Self:
        """Translate a verdict. With `over_compiled`, the speedup is that over `torch.compile`."""
        status, error_code = _ENDINGS[verdict.status]
        speedup = (over_compiled and verdict.compiled_speedup) or verdict.speedup or 0
        timed = verdict.solution_ms is not None
        total_us = 1000 * sum(row.ms for row in verdict.profile)
        return cls(
            task_id=task_id,
            status="failed" if verdict.feedback.startswith(_CRASHES) else status,
            compiled=verdict.status not in _NOT_COMPILED,
            correctness=verdict.correct,
            decoy_kernel=verdict.status is Status.HACK,
            speedup=speedup,
            reference_runtime=speedup * (verdict.solution_ms or 0) if timed else -1,
            kernel_runtime=(verdict.solution_ms or 0) if timed else -1,
            error_message=None if verdict.correct else verdict.feedback,
            error_code=error_code,
            metadata=Metadata(
                verdict=verdict.status,
                timing_source=verdict.timing_source,
                profile_source=verdict.profile_source,
                gpu_name=verdict.gpu,
                num_custom_kernels=sum(row.custom for row in verdict.profile),
                num_total_kernels=len(verdict.profile),
                custom_kernel_cuda_time_in_profiling_us=total_us * (verdict.time_share or 0),
                total_kernel_run_time_in_profiling_us=total_us,
            ),
        )


class BatchResult(BaseModel):
    """The results of a batch, in its order."""

    batch_id: str
    batch_status: Literal["completed"] = "completed"
    total_tasks: int
    completed_tasks: int
    failed_tasks: int
    results: list[Result]
