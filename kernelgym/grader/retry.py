"""Worker-side retries."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from kernelgym.grader.messages import infra_verdict
from kernelgym.tasks import Task
from rewards.verdict import Shapes, Status, Verdict

Result = TypeVar("Result")
TRIES_IN_WORKER = 2


def retry_our_failures(task: Task, attempt: Callable[[], Result], restart: Callable[[], bool]) -> Result | Verdict:
    """After a failure of the grader's own, restart and try again. `restart` returns False if the worker is closed."""
    for _ in range(TRIES_IN_WORKER):
        try:
            return attempt()
        except (InfraError, OSError) as error:
            failure = infra_verdict(task, error)
        if not restart():
            break
    return failure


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
