"""The jobs of the research release's protocol. A client names each one, and it goes on if that client hangs up."""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache

from kernelgym.config import GraderConfig
from kernelgym.grader.cache import Recent
from kernelgym.service.admission import AdmissionQueue, failure_of
from kernelgym.service.errors import HttpError
from kernelgym.service.release_records import Evaluation, Result
from kernelgym.tasks import Task
from rewards.verdict import Verdict

log = logging.getLogger(__name__)
MAX_RESULTS = 50_000


@dataclass
class Job:
    """One submission, under the id that its client chose."""

    id: str
    future: asyncio.Future[Verdict]
    over_compiled: bool  # the client asked for the speedup over `torch.compile`
    withdrawn: bool = False  # a client cancelled it

    def result(self) -> Result:
        """Return the result so far. Raise a 503 if the service failed."""
        if self.withdrawn:
            return Result(task_id=self.id, status="cancelled", error_message="It was cancelled.")
        if not self.future.done():
            return Result(task_id=self.id, status="processing")
        if failure := failure_of(self.future):
            raise failure
        return Result.of(self.id, self.future.result(), self.over_compiled)

    async def finished(self) -> Result:
        await asyncio.wait([self.future])
        return self.result()


class Jobs:
    """The jobs that run and the latest that have finished, by id."""

    def __init__(self, queue: AdmissionQueue) -> None:
        self._queue = queue
        self._running: dict[str, Job] = {}
        self._done = Recent[Job](MAX_RESULTS)

    def start(self, request: Evaluation) -> Job:
        """Start a job. A repeated id gets its existing job, unless that was cancelled or the service failed it."""
        known = self._running.get(request.task_id) or self._done.get(request.task_id)
        if known and not (known.future.done() and (request.force_refresh or failure_of(known.future))):
            return known
        if mismatch := _mismatch(request, self._queue.grader):
            _warn_once(mismatch)  # the release's client shows only the status code
            raise HttpError(400, mismatch)
        task = Task("request", request.reference_code, entry_point=request.entry_point)
        future = self._queue.submit(task, request.kernel_code, bool(request.is_valid))
        job = Job(request.task_id, future, over_compiled=request.reference_backend == "torch_compile")
        self._running[job.id] = job
        future.add_done_callback(lambda _: self._store(job))
        return job

    def find(self, task_id: str) -> Job:
        if job := self._running.get(task_id) or self._done.get(task_id):
            return job
        raise HttpError(404, f"There is no such task_id among those that run and the last {MAX_RESULTS}.")

    def _store(self, job: Job) -> None:
        if self._running.get(job.id) is job:
            self._done.put(job.id, self._running.pop(job.id))


def _mismatch(request: Evaluation, grader: GraderConfig) -> str | None:
    """Say if the request asks for a language or a baseline that the service lacks, which would give wrong rewards."""
    if request.backend not in (None, grader.backend):
        return f"This service grades only the backend '{grader.backend}'. grader.backend chooses it."
    if (request.reference_backend, grader.baseline) in (("torch_compile", "eager"), ("pytorch", "compile")):
        return f"For reference_backend '{request.reference_backend}', serve with grader.baseline=both."
    return None


@cache
def _warn_once(detail: str) -> None:
    log.warning("Refused a request. %s", detail)
