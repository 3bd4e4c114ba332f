"""The pool: it takes submissions, shares work between equal ones, and delivers verdicts."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from kernelgym.config import PoolConfig
from kernelgym.errors import UserError
from kernelgym.grader.cache import VerdictCache
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.parse import Source, read_source
from kernelgym.pool.attendant import Attendant
from kernelgym.pool.backlog import Job
from kernelgym.pool.scheduler import Scheduler
from kernelgym.pool.station import Station, Worker, as_station
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

CLOSE_SECONDS = 5
COUNTS = (
    *("submitted", "verdicts", "cache_hits", "cancelled", "stopped_early", "late_builds", "reference_timings"),
    *("retries", "restarts", "probes", "blamed", "infra_errors", "regraded", "disagreed"),
    *(f"{stage}_seconds" for stage in ("wait", "prepare", "compile", "rehearse", "check", "reference", "time")),
    "device_seconds",
)


class Pool:
    """`docs/pool.md` describes it. Without `compilers`, each worker compiles for itself."""

    def __init__(
        self,
        workers: Sequence[Station | Worker],
        cache: bool = True,
        *,
        compilers: Sequence[Station] = (),
        config: PoolConfig | None = None,
        seed: int = 0,
    ) -> None:
        self._config, self._seed, self._shares = config or PoolConfig(), seed, cache
        self._verdicts = VerdictCache(cache)
        self._scheduler = Scheduler(self._settle, self._config.gpu_model)
        self.closed = self._scheduler.closed
        self._room = threading.Condition()  # its lock guards all that follows
        self._jobs: dict[Hashable, Job] = {}
        self._waiters: dict[Job, dict[Future[Verdict], Source]] = {}
        self._outstanding = Counter[bool]()  # of training, and of evaluation
        self._counts = Counter[str]()
        self._attendants: list[Attendant] = []
        for compiler in compilers:
            self.add(compiler, compiles=True)
        for worker in workers:
            self.add(worker)

    def add(self, worker: Station | Worker, compiles: bool = False) -> None:
        """At any time. The pool closes it."""
        with self._room:
            if self.closed.is_set():
                worker.close()
                return
            self._attendants.append(attendant := Attendant(as_station(worker), self._scheduler, compiles))
            attendant.start()

    def submit(self, task: Task, reply: str, *, evaluation: bool = False) -> Future[Verdict]:
        """It waits only while `pool.max_queue` submissions of its kind are outstanding. The future can be cancelled."""
        source, future = read_source(task, reply), Future[Verdict]()
        order = self._order(task, source, evaluation)
        key = order.key if self._shares else future
        with self._room:
            self._room.wait_for(lambda: self._outstanding[evaluation] < self._config.max_queue or self.closed.is_set())
            if self.closed.is_set():
                raise UserError("This pool is closed.")
            verdict, shared = self._verdicts.get(key), self._jobs.get(key)
            self._counts.update(submitted=1, cache_hits=int(bool(verdict or shared)), verdicts=int(bool(verdict)))
            if not verdict:
                job = self._jobs[key] = shared or Job(order, key, evaluation)
                self._waiters.setdefault(job, {})[future] = source
                self._outstanding[evaluation] += 1
                future.add_done_callback(partial(self._leave, job, evaluation))
        if verdict:
            future.set_result(source.localise(verdict))
        elif not shared:
            self._scheduler.add(job)
        elif evaluation and not job.evaluation:
            self._scheduler.promote(job)
        return future

    def metrics(self) -> dict[str, float]:
        """Queues and states as they are now, and counts and seconds since the last call."""
        with self._room:
            counts, self._counts = self._counts, Counter()
        figures = dict.fromkeys(COUNTS, 0.0) | self._scheduler.report() | dict(counts)
        figures["device_seconds_per_verdict"] = figures["device_seconds"] / max(figures["verdicts"], 1)
        figures["disagreement"] = figures["disagreed"] / max(figures["regraded"], 1)
        return {name: float(figure) for name, figure in figures.items()}

    def close(self) -> None:
        """Cancel what has no verdict yet, and end the workers."""
        with self._room:
            if self.closed.is_set():
                return
            self._scheduler.close()
            self._room.notify_all()
            futures = [future for waiters in self._waiters.values() for future in waiters]
        for future in futures:
            future.cancel()
        for attendant in self._attendants:
            attendant.station.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for attendant in self._attendants:
            attendant.join(max(deadline - time.monotonic(), 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _order(self, task: Task, source: Source, evaluation: bool) -> GradeRequest:
        order = GradeRequest(task, source.code, source.refusal)
        if evaluation or not self._config.train_trials:
            return order
        # The sample comes from a hash, so that a verdict does not depend on what was submitted before it.
        sampled = derive_seed(self._seed, "regrade", *order.key) < self._config.regrade_share * 2**63
        return replace(order, trials=self._config.train_trials, regrade=sampled)

    def _settle(self, job: Job, result: Verdict | Exception) -> None:
        job.order = replace(job.order, built=None)  # a future keeps its job alive, and need not keep the artefacts
        with self._room:
            waiters = self._drop(job)
            if isinstance(result, Verdict):
                self._verdicts.put(job.key, result)
                self._counts.update(verdicts=len(waiters), infra_errors=int(result.status is Status.INFRA_ERROR))
        for future, source in waiters.items():
            with suppress(InvalidStateError):  # cancelled just now
                if isinstance(result, Verdict):
                    future.set_result(source.localise(result))
                else:
                    future.set_exception(result)

    def _leave(self, job: Job, evaluation: bool, future: Future[Verdict]) -> None:
        with self._room:
            self._outstanding[evaluation] -= 1
            self._room.notify_all()
            if not future.cancelled():
                return
            future.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would never see it
            self._counts["cancelled"] += 1
            waiters = self._waiters.get(job, {})
            if not waiters.pop(future, None) or waiters:
                return
            self._drop(job)
        self._scheduler.cancel(job)

    def _drop(self, job: Job) -> dict[Future[Verdict], Source]:
        if self._jobs.get(job.key) is job:
            del self._jobs[job.key]
        return self._waiters.pop(job, {})
