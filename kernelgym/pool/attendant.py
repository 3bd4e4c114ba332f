"""The thread that starts one worker or compiler, brings it jobs, and replaces it."""

import threading
from dataclasses import replace
from typing import Any

from kernelgym.grader.orders import Brief, Outcome
from kernelgym.pool.backlog import Job
from kernelgym.pool.scheduler import Scheduler
from kernelgym.pool.station import Station, WorkerLostError
from rewards.verdict import Status, Verdict

START_TRIES = 3
PING_SECONDS = 5  # one that dies while idle is replaced before it is needed
REST_SECONDS = 120  # before one that was set aside is started and probed again


class _JobFailedError(WorkerLostError):
    """The worker answered, with a failure of ours. Its CUDA context may be ruined."""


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
        return f"a kernel that is known to be right failed on it: {complaint}" if complaint else None

    def _passes_probe(self) -> bool:
        try:
            return not self._probe()
        except Exception:  # noqa: BLE001 - however it failed, only a new process mends it
            return False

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
                # A task that we always fail on, such as one too large for the device, must not cost every worker.
                sound = isinstance(loss, _JobFailedError) and self._passes_probe()
                self._scheduler.lose(self._seat, loss, begun, replaced=not sound)
                if not sound:
                    return
            except Exception as error:  # noqa: BLE001 - a bug of ours, raised again in whoever waits
                if job:
                    self._scheduler.finish(self._seat, job, error)

    def _attend(self, job: Job) -> None:
        if self._seat.compiles:
            outcome: Outcome = self.station.call("build", job.brief, job.order)
        elif self._scheduler.briefed(self._seat, job, brief := self._prepare("brief", job)):
            measured = brief.blank.timing_source == "measured" and not job.order.refusal
            unusable = self._prepare("time_reference", job) if measured else None
            outcome = Outcome(unusable) if unusable else self.station.call("work", job.order)
        else:
            return
        if outcome.suspect:
            _refuse_failure(outcome.result)
            if complaint := self._probe():  # so the verdict may be the device's fault
                raise WorkerLostError(complaint)
            outcome = replace(outcome, counts={**outcome.counts, "probes": 1})
        self._scheduler.finish(self._seat, job, outcome)

    def _prepare(self, method: str, job: Job) -> Any:
        """A call of its own, so that a task which kills its worker is not taken for a solution that does."""
        try:
            result = self.station.call(method, job.order.task)
        except WorkerLostError as loss:
            raise WorkerLostError(f"{loss}, while it prepared the task") from None
        _refuse_failure(result.blank if isinstance(result, Brief) else result)
        return result


def _refuse_failure(result: object) -> None:
    if isinstance(result, Verdict) and result.status is Status.INFRA_ERROR:
        raise _JobFailedError(result.feedback.removeprefix("The grader failed: "))
