"""The pool's handle on a worker or a compiler."""

from typing import Any, Protocol

from kernelgym.grader.messages import CompileSpec, GradeRequest, WorkerResult
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict


class Worker(Protocol):
    def grade(self, task: Task, solution: str) -> Verdict: ...

    def close(self) -> None: ...


class WorkerLostError(Exception):
    """The worker must be replaced. `killed` says that it died, hung or broke on a node which is still there."""

    def __init__(self, reason: str, killed: bool = False) -> None:
        super().__init__(reason)
        self.killed = killed


class DeadlyTaskError(WorkerLostError):
    """The worker was lost to the task's own code, while it had no solution."""


class Station:
    """A `Referee` or a `Compiler` in this process. `start` and `call` may raise `WorkerLostError`."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def start(self) -> None:
        """Put a new one in place of the last, and wait until it answers. In this process, each mends itself."""

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._target, method)(*args)

    def close(self) -> None:
        self._target.close()


def as_station(worker: Station | Worker) -> Station:
    if isinstance(worker, Station):
        return worker
    return Station(worker if hasattr(worker, "prepare") else _Plain(worker))


class _Plain:
    """A referee's methods over `grade` alone."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def ping(self) -> None:
        """It names no GPU, and nothing can be known against it."""

    probe = ping

    def prepare(self, task: Task) -> CompileSpec:
        return CompileSpec(Verdict(status=Status.NO_CODE, task_hash=task.hash))

    def run_task(self, task: Task) -> None:
        """It runs no task without a solution."""

    def judge(self, order: GradeRequest) -> WorkerResult:
        return WorkerResult(self._worker.grade(order.task, order.code), held=frozenset({order.task.hash}))

    def close(self) -> None:
        self._worker.close()
