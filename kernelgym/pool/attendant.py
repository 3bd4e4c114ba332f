"""The thread that starts one worker or compiler, brings it jobs, and replaces it."""

import threading
from dataclasses import replace
from typing import Any

from kernelgym.grader.messages import CompileSpec, WorkerResult
from kernelgym.pool.backlog import Job
from kernelgym.pool.scheduler import Scheduler
from kernelgym.pool.station import DeadlyTaskError, Station, WorkerLostError
from rewards.verdict import Status, Verdict

START_TRIES = 3
PING_SECONDS = 5  # one that dies while idle is replaced before it is needed
REST_SECONDS = 120  # before one that was set aside is started and probed again
HARDWARE = "uncorrectable"  # in CUDA's ECC and NVLink errors, which a large task may meet and the probe may not


class _JobFailedError(WorkerLostError):
    """A failure of ours on a worker that is still sound. A task too large for the device must not cost every worker."""


class Attendant(threading.Thread):
    def __init__(self, station: Station, scheduler: Scheduler, compiles: bool) -> None:
        super().__init__(daemon=True)
        self.station, self._scheduler, self._seat = station, scheduler, scheduler.new_seat(compiles)

    def run(self) -> None:
        probe = False
        while not self._scheduler.closed.is_set():
            if complaint := self._start(probe):
                # It stays alive meanwhile, so that Ray puts no other worker on its GPU.
                self._scheduler.set_aside(self._seat, complaint)
                self._scheduler.closed.wait(REST_SECONDS)
            else:
                self._serve()
            probe = True

    def _start(self, probe: bool) -> str | None:
        """Why it cannot work, if it cannot."""
        for _ in range(START_TRIES):
            try:
                self.station.start()
                model = self.station.call("ping")
                return (self._scheduler.objection(model) if model else None) or (self._probe() if probe else None)
            except Exception as error:  # noqa: BLE001 - this thread must outlive any worker, and the reason is reported
                complaint = f"it did not start: {error}"
        return complaint

    def _probe(self) -> str | None:
        complaint = self.station.call("probe")
        return (
            f"a kernel that is known to be right failed on it: {getattr(complaint, 'reason', complaint)}"
            if complaint
            else None
        )

    def _require_sound(self, killed: bool) -> None:
        try:
            complaint = self._probe()
        except WorkerLostError as loss:
            raise WorkerLostError(str(loss), killed and loss.killed) from None
        except Exception as error:  # noqa: BLE001 - however it failed, only a new process mends it
            complaint = repr(error)
        if complaint:
            raise WorkerLostError(f"a worker broke: {complaint}", killed)

    def _serve(self) -> None:
        """Until the worker is lost or the pool closes."""
        while not self._scheduler.closed.is_set():
            job, begun = self._scheduler.take(self._seat, PING_SECONDS), False
            try:
                self.station.call("ping")
                if job:
                    begun = True
                    self._attend(job)
            except WorkerLostError as loss:
                sound = isinstance(loss, _JobFailedError)
                self._scheduler.lose(self._seat, loss, begun, replaced=not sound)
                if not sound:
                    return
            except Exception as error:  # noqa: BLE001 - a bug of ours is raised again in whoever waits
                if not (job and begun):  # it failed the ping
                    self._scheduler.lose(self._seat, WorkerLostError(str(error)), begun=False, replaced=True)
                    return
                self._scheduler.finish(self._seat, job, error)

    def _attend(self, job: Job) -> None:
        if job.is_retried:  # or this worker's own fault would count against the solution or the task
            self._require_sound(killed=False)
        if self._seat.compiles:
            outcome: WorkerResult = self.station.call("build", job.brief, job.order)
        elif self._scheduler.briefed(self._seat, job, self._run_task("prepare", job)):
            if job.kills:
                self._run_task("run_task", job)
            outcome = self.station.call("judge", job.order)
        else:
            return
        if outcome.suspect:
            self._examine(outcome.result)
            outcome = replace(outcome, counts={**outcome.counts, "probes": 1})
        self._scheduler.finish(self._seat, job, outcome)

    def _run_task(self, method: str, job: Job) -> Any:
        """A call of its own, so that a task which kills its worker is not taken for a solution that does."""
        try:
            result = self.station.call(method, job.order.task)
            if (
                _is_our_failure(verdict := result.base_verdict if isinstance(result, CompileSpec) else result)
                or method == "run_task"
            ):
                self._examine(verdict)
        except WorkerLostError as loss:
            if loss.killed:
                error = DeadlyTaskError if job.is_retried and HARDWARE not in str(loss) else WorkerLostError
                raise error(f"{loss}, while it ran the task alone") from None
            raise
        return result

    def _examine(self, doubtful: Any) -> None:
        """If the device is broken, it may have caused this result, or the job may have broken it."""
        self._require_sound(killed=True)
        if _is_our_failure(doubtful):
            raise _JobFailedError(doubtful.feedback.removeprefix("The grader failed: "))


def _is_our_failure(result: object) -> bool:
    return isinstance(result, Verdict) and result.status is Status.INFRA_ERROR
