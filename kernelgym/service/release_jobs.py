"""The release's jobs, by the ids that its clients choose. One goes on when its client hangs up."""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache

from kernelgym.grader.cache import Recent
from kernelgym.service.desk import Desk, Ticket, redeem
from kernelgym.service.refusal import Refusal
from kernelgym.service.release_records import Evaluation, Result, Standing
from kernelgym.tasks import Task

log = logging.getLogger(__name__)
MAX_RESULTS = 50_000


@dataclass
class Job:
    id: str
    over_compiled: bool
    ticket: Ticket
    withdrawn: bool = False  # by a client

    def result(self) -> Result:
        """It raises a 503 if we failed."""
        if self.withdrawn:
            return Result(task_id=self.id, status="cancelled", error_message="It was cancelled.")
        if not self.ticket.done():
            return Result(task_id=self.id, status="processing")
        return Result.of(self.id, redeem(self.ticket), self.over_compiled)

    def standing(self) -> Standing:
        """The release's client asks this once it has given up on a 503. Another would hold it until its deadline."""
        try:
            return self.result()
        except Refusal as refusal:
            return Standing(task_id=self.id, status="failed", error_message=str(refusal))

    async def finished(self) -> Result:
        await asyncio.wait([self.ticket])
        return self.result()


class Jobs:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._running: dict[str, Job] = {}
        self._done = Recent[Job](MAX_RESULTS)

    def start(self, request: Evaluation) -> Job:
        """A repeated id gets the job that it has, unless that was cancelled or we failed it."""
        known = self._running.get(request.task_id) or self._done.get(request.task_id)
        if known and (not known.ticket.done() or (_has_verdict(known) and not request.force_refresh)):
            return known
        self._check_settings(request)
        task = Task("request", request.reference_code, entry_point=request.entry_point)
        ticket = self._desk.submit(task, request.kernel_code, bool(request.is_valid))
        job = self._running[request.task_id] = Job(
            request.task_id, request.reference_backend == "torch_compile", ticket
        )
        ticket.add_done_callback(lambda _: self._store(job))
        return job

    def find(self, task_id: str) -> Job:
        if job := self._running.get(task_id) or self._done.get(task_id):
            return job
        raise Refusal(404, f"There is no such task_id among those that run and the last {MAX_RESULTS}.")

    def cancel(self, task_id: str) -> Job:
        if not (job := self.find(task_id)).ticket.cancel():
            raise Refusal(404, "It has finished, so it cannot be cancelled.")
        job.withdrawn = True
        return job

    def _store(self, job: Job) -> None:
        if self._running.get(job.id) is job:
            self._done.put(job.id, self._running.pop(job.id))

    def _check_settings(self, request: Evaluation) -> None:
        """Another language or baseline than was asked for would give wrong rewards."""
        grader = self._desk.grader
        if request.backend not in (None, grader.backend):
            raise _mismatch(f"This service grades only the backend '{grader.backend}'. grader.backend chooses it.")
        if (request.reference_backend, grader.baseline) in (("torch_compile", "eager"), ("pytorch", "compile")):
            raise _mismatch(f"For reference_backend '{request.reference_backend}', serve with grader.baseline=both.")


def _has_verdict(job: Job) -> bool:
    try:
        return bool(redeem(job.ticket))
    except Refusal:
        return False


def _mismatch(detail: str) -> Refusal:
    _warn_once(detail)  # the release's client shows only the status code
    return Refusal(400, detail)


@cache
def _warn_once(detail: str) -> None:
    log.warning("Refused a request. %s", detail)
