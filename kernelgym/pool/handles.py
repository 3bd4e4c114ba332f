"""The pool's handles on workers and compilers. They make the calls, and probe a worker whose result is in doubt."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from queue import SimpleQueue
from typing import Any

from kernelgym.grader.blame import KilledInTaskError, TryFailedError, WorkerLostError
from kernelgym.grader.messages import BuildArtefacts, Builder, CompileSpec, GradeRequest, Worker, WorkerResult
from kernelgym.pool.base import Counters
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

PROBE_FAILED = "a kernel that is known to be right failed on it"


class State(StrEnum):
    """What a worker or a compiler is doing. The values are the names in the metrics."""

    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    QUARANTINED = "aside"


@dataclass(eq=False)
class Handle:
    """A worker or a compiler, with what the pool knows about it. Its calls may raise `TryFailedError`."""

    target: Worker | Builder
    restart: Callable[[], None] | None  # replaces the target's process; a target in this process mends itself
    counters: Counters
    state: State = State.STARTING
    held: frozenset[str] = frozenset()  # the hashes of the tasks that it has prepared
    busy_since: float = 0.0
    inbox: SimpleQueue[Any] = field(default_factory=SimpleQueue)  # its next job, or None when the pool closes

    def _require_sound(self, may_be_killed: bool) -> None:
        """Probe the target, and give it up if that fails. `may_be_killed` says that it has just run the job."""
        try:
            failure = self.target.probe()
        except WorkerLostError as loss:
            raise WorkerLostError(str(loss), may_be_killed and loss.killed) from None
        except Exception as error:  # noqa: BLE001 - however it failed, only a new process mends it
            raise WorkerLostError(f"a worker broke: {error!r}", may_be_killed) from None
        if failure:
            raise WorkerLostError(f"a worker broke: {PROBE_FAILED}: {failure.reason}", may_be_killed, failure.hardware)

    def _verify(self, result: Verdict | BuildArtefacts | None) -> None:
        """Probe after a doubtful result: a broken device may have caused it, or the job may have broken the device.

        An `infra_error` on a sound device fails only the try, so that one oversized task does not cost every worker.
        """
        self._require_sound(may_be_killed=True)
        if isinstance(result, Verdict) and result.status is Status.INFRA_ERROR:
            raise TryFailedError(result.feedback)

    def _accept(self, outcome: WorkerResult) -> Verdict | BuildArtefacts:
        if outcome.suspect:
            self._verify(outcome.result)
        self.held = outcome.held
        self.counters.add(**outcome.counts, probes=outcome.suspect)
        return outcome.result


class WorkerHandle(Handle):
    """A handle on a worker. The task runs in calls of its own, so that its crash is not taken for a solution's."""

    target: Worker

    def prepare(self, task: Task, probe_first: bool) -> CompileSpec:
        if probe_first:
            self._require_sound(may_be_killed=False)
        with _task_alone():
            spec = self.target.prepare(task)
            if spec.base_verdict.status is Status.INFRA_ERROR:
                self._verify(spec.base_verdict)
        self.counters.add(prepare_seconds=time.monotonic() - self.busy_since)
        return spec

    def run_task(self, task: Task) -> None:
        """Run the task's own part of grading, without a solution, and check that the worker is still sound."""
        with _task_alone():
            self._verify(self.target.run_task(task))

    def judge(self, request: GradeRequest) -> Verdict:
        verdict = self._accept(self.target.judge(request))
        assert isinstance(verdict, Verdict)
        return verdict


class CompilerHandle(Handle):
    """A handle on a compiler."""

    target: Builder

    def build(self, spec: CompileSpec, request: GradeRequest, probe_first: bool) -> Verdict | BuildArtefacts:
        if probe_first:
            self._require_sound(may_be_killed=False)
        return self._accept(self.target.build(spec, request))


@contextmanager
def _task_alone() -> Iterator[None]:
    try:
        yield
    except WorkerLostError as loss:
        if loss.killed:
            raise KilledInTaskError(f"{loss}, while it ran the task alone", hardware=loss.hardware) from None
        raise
