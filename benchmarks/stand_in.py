"""A base class for workers that only pretend to grade, in benchmarks and tests of what lies above the grader."""

from abc import ABC, abstractmethod
from typing import NoReturn

from kernelgym import Task, Verdict
from kernelgym.grader.messages import CompileSpec, GradeRequest, Worker, WorkerResult
from rewards.verdict import Status


class StandInWorker(Worker, ABC):
    """A worker with no device. It passes every probe, finds every task usable, and gets its verdicts from `grade`."""

    @abstractmethod
    def grade(self, task: Task, solution: str) -> Verdict: ...

    def ping(self) -> str | None:
        return None

    def probe(self) -> None:
        return None

    def prepare(self, task: Task) -> CompileSpec:
        return CompileSpec(Verdict(status=Status.NO_CODE, task_hash=task.hash))

    def run_task(self, task: Task) -> None:
        return None

    def audit(self, task: Task) -> NoReturn:
        raise NotImplementedError("a stand-in worker runs no task, and so cannot audit one")

    def judge(self, request: GradeRequest) -> WorkerResult:
        return WorkerResult(self.grade(request.task, request.code), held=frozenset({request.task.hash}))

    def close(self) -> None:
        return None
