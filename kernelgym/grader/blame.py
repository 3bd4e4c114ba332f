"""Retry and blame: who is at fault when a try at grading fails, and when to stop trying.

A worker deals with what it survives, such as the loss of a runner or a referee, through the functions at the end of
this file. If the worker itself is lost, or gives up, the pool counts that with `Blame`:

| What happened                                                         | At fault       | After `TRIES` of them |
|-----------------------------------------------------------------------|----------------|-----------------------|
| A worker or compiler was killed while it had the solution             | the solution   | `runtime_error`       |
| A worker that had just passed its probe was killed by the task alone  | the task       | `task_error`          |
| Anything else, such as a lost node or an error in the grader          | infrastructure | `infra_error`         |

A worker counts as killed if it died, hung or failed its probe, on a node that is still there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from traceback import extract_tb
from typing import TypeVar

from kernelgym.errors import (
    DeviceError,
    DeviceFullError,
    InfraError,
    KilledError,
    RunnerFullError,
    SolutionError,
    TaskError,
)
from kernelgym.grader.messages import CompileSpec, GradeRequest, infra_verdict
from kernelgym.tasks import Task
from kernelgym.text import printable
from rewards.plugins import PluginError
from rewards.verdict import Shapes, Status, Verdict

Result = TypeVar("Result")
TRIES, TRIES_IN_WORKER = 3, 2
MAX_FAILURE_CHARS = 4000


class TryFailedError(Exception):
    """A try at grading failed, but the worker is sound. The message is the feedback of the worker's `infra_error`."""


class WorkerLostError(TryFailedError):
    """A try at grading failed, and the worker or compiler must be replaced.

    `killed`: it died, hung or broke on a node that is still there, so the solution may be the cause.
    `hardware`: its probe reported a fault of the device itself, which a large task may meet and a small one may not.
    """

    def __init__(self, reason: str, killed: bool = False, hardware: bool = False) -> None:
        super().__init__(reason)
        self.killed, self.hardware = killed, hardware


class KilledInTaskError(WorkerLostError):
    """A worker was killed while it ran the task's own code, so no solution can be the cause."""


class RefereeLostError(InfraError):
    """A referee's process ended, or passed a limit.

    `in_task`: the task's own code was running. `ran_solution`: a solution had been started during that call.
    `certain`: nothing but the task can be the cause.
    """

    def __init__(self, reason: str, in_task: bool, ran_solution: bool, certain: bool = False) -> None:
        super().__init__(reason)
        self.in_task, self.ran_solution, self.certain = in_task, ran_solution, certain


@dataclass(slots=True)
class Blame:
    """The failed tries of one job, counted by who is at fault."""

    solution: int = 0
    task: int = 0
    infrastructure: int = 0

    @property
    def is_retry(self) -> bool:
        """Whether a try has failed. If so, a worker must pass its probe first, or its own fault would be the job's."""
        return bool(self.solution or self.task or self.infrastructure)

    def charge(self, failure: TryFailedError, request: GradeRequest, spec: CompileSpec | None) -> Verdict | None:
        """Count a failed try. Return the job's verdict if it has no tries left, and None if it should try again."""
        match failure:
            case KilledInTaskError(hardware=False) if self.is_retry:  # on a first try, the worker was not probed
                self.task += 1
            case WorkerLostError(killed=True) if request.runs_code:
                self.solution += 1
            case _:
                self.infrastructure += 1

        if self.task >= TRIES:
            feedback = f"The task is unusable: its own code brought down the grader's worker {TRIES} times."
            return Verdict(status=Status.TASK_ERROR, feedback=feedback, task_hash=request.task.hash)
        if self.solution >= TRIES and spec:
            feedback = f"Runtime error. It brought down the grader's worker each of the {TRIES} times that it ran."
            return replace(spec.base_verdict, status=Status.RUNTIME_ERROR, feedback=feedback)
        if self.infrastructure < TRIES:
            return None
        if isinstance(failure, WorkerLostError):
            return infra_verdict(request.task, failure)
        return Verdict(status=Status.INFRA_ERROR, feedback=str(failure), task_hash=request.task.hash)


def retry_our_failures(task: Task, attempt: Callable[[], Result], restart: Callable[[], bool]) -> Result | Verdict:
    """After a failure of the grader's own, restart and try again. `restart` returns False if the worker is closed."""
    for _ in range(TRIES_IN_WORKER):
        try:
            return attempt()
        except PluginError:  # the user's own rule is broken, which stops the run
            raise
        except Exception as error:  # noqa: BLE001 - whatever it is, it is neither the task's nor the solution's
            failure = infra_verdict(task, describe_failure(error))
        if not restart():
            break
    return failure


def describe_failure(error: Exception) -> str:
    """Describe a failure of the grader's own in a few lines. An unexpected one gets its type and its place."""
    text = str(error)
    if not isinstance(error, InfraError | OSError):
        place = "".join(f" ({Path(at.filename).name}:{at.lineno})" for at in extract_tb(error.__traceback__)[-1:])
        text = f"{type(error).__name__}{place}: {text}"
    return printable(text[:MAX_FAILURE_CHARS], keep="\n")


def again_if_referee_lost(attempt: Callable[[], Result], run_task_alone: Callable[[], object]) -> Result:
    """Blame a solution for a lost referee only if a new one survives the task alone, and is then lost again."""
    try:
        return attempt()
    except RefereeLostError as loss:
        if loss.certain:
            raise TaskError(str(loss)) from None
        ran_solution = loss.ran_solution
    if ran_solution:
        again_if_referee_lost(run_task_alone, run_task_alone)
    try:
        return attempt()
    except RefereeLostError as loss:
        if loss.certain or (loss.in_task and not loss.ran_solution):
            raise TaskError(str(loss)) from None
        if ran_solution and loss.ran_solution:
            raise SolutionError(Status.RUNTIME_ERROR, "It brought down the grader both times that it ran.") from None
        raise InfraError(f"a referee was lost: {loss}") from None


def again_if_killed(attempt: Callable[[], Result]) -> Result:
    """Blame a solution only for its second SIGKILL: when others fill the machine's memory, Linux kills a runner."""
    with suppress(KilledError):
        return attempt()
    try:
        return attempt()
    except KilledError as error:
        raise error.scored from None


def again_if_device_full(attempt: Callable[[], Result], run_task_alone: Callable[[], None], shapes: Shapes) -> Result:
    """Blame a solution for a full GPU only if the task fits alone, and a second attempt fills the GPU again.

    A `TaskError` counts as a full GPU here, since cuDNN, for one, only says that it found no engine.
    """
    with suppress(DeviceError, TaskError, RunnerFullError):
        return attempt()
    run_task_alone()
    with suppress(DeviceError, TaskError):
        return attempt()
    with failing_at([shapes]):
        raise SolutionError(Status.RUNTIME_ERROR, "It left too little of the GPU's memory to check its outputs.")


@contextmanager
def as_our_failure() -> Iterator[None]:
    """For the reference in a runner. The referee has already run the task, so a failure here is the grader's."""
    try:
        yield
    except (SolutionError, KilledError) as error:
        kind = DeviceFullError if isinstance(error, RunnerFullError) else InfraError
        raise kind(f"the reference could not be timed: {error}") from None


@contextmanager
def failing_at(shapes: Sequence[Shapes]) -> Iterator[None]:
    """A solution's failure inside this block records the sizes at which the solution was run."""
    try:
        yield
    except (SolutionError, KilledError) as error:
        (error.scored if isinstance(error, KilledError) else error).checked_shapes = tuple(shapes)
        raise
