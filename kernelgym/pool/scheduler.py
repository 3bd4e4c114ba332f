"""Where each job goes next: to a worker to prepare its task, to a compiler, to a worker to run, or back to the pool."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum

from kernelgym.grader.cache import Recent
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, WorkerResult, infra_verdict
from kernelgym.pool.backlog import Backlog, Job, Lane
from kernelgym.pool.station import DeadlyTaskError, WorkerLostError
from rewards.verdict import Status, Verdict

log = logging.getLogger(__name__)
TRIES = 3
MAX_BRIEFS = 4096
BUILT_AHEAD = 16  # for each worker; a compiled job holds its artefacts in memory


class State(StrEnum):
    STARTING = "starting"
    IDLE = "idle"
    BUSY = "busy"
    ASIDE = "aside"


@dataclass(eq=False)
class Seat:
    """A worker or a compiler, as the scheduler sees it."""

    compiles: bool
    wake: threading.Condition
    state: State = State.STARTING
    job: Job | None = None
    since: float = 0.0  # when it got the job
    held: frozenset[str] = frozenset()


@dataclass
class Tier:
    seats: list[Seat] = field(default_factory=list)
    backlog: Backlog = field(default_factory=Backlog)
    complaint: str = ""  # why the last one was set aside


class Scheduler:
    """One lock guards it all, and is never held while a worker is called or a verdict delivered."""

    def __init__(self, settle: Callable[[Job, Verdict | Exception], None], gpu_model: str | None) -> None:
        self.workers, self.compilers = Tier(), Tier()
        self.closed = threading.Event()
        self._settle, self._wanted_model = settle, gpu_model or ""
        self._model: str | None = None
        self._lock = threading.Lock()
        self._briefs = Recent[CompileSpec](MAX_BRIEFS)
        self._counts: defaultdict[str, float] = defaultdict(float)
        self._ended: list[tuple[Job, Verdict | Exception]] = []

    def add(self, job: Job) -> None:
        with self._changing():
            self._route(job)

    def promote(self, job: Job) -> None:
        """An evaluation has come to wait for this job too."""
        with self._changing():
            job.evaluation = True
            if job.lane:
                job.lane.remove(job)
                self._route(job)

    def cancel(self, job: Job) -> None:
        """A stage that has begun runs to its end."""
        with self._changing():
            job.cancelled = True
            if job.lane:
                job.lane.remove(job)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for seat in (*self.workers.seats, *self.compilers.seats):
                seat.wake.notify()

    def report(self) -> dict[str, float]:
        """Its state now, and its counts since the last report."""
        with self._lock:
            figures, self._counts = self._counts, defaultdict(float)
            for name, tier in ("workers", self.workers), ("compilers", self.compilers):
                figures[f"{name}_queue"] = len(tier.backlog)
                for state in State:
                    figures[f"{name}_{state}"] = sum(seat.state is state for seat in tier.seats)
        return figures

    # Each seat's own thread calls the rest.

    def new_seat(self, compiles: bool) -> Seat:
        with self._lock:
            self._tier(seat := Seat(compiles, threading.Condition(self._lock))).seats.append(seat)
        return seat

    def objection(self, model: str) -> str | None:
        """The first model of GPU that is admitted is the pool's, since speedups on two do not compare."""
        with self._lock:
            if self._wanted_model.lower() not in model.lower():
                return f"its GPU is {model}, and pool.gpu_model is '{self._wanted_model}'"
            self._model = self._model or model
            if model != self._model:
                return f"its GPU is {model}, and this pool measures on {self._model}. pool.gpu_model chooses"
        return None

    def take(self, seat: Seat, seconds: float) -> Job | None:
        with self._changing():
            if not seat.job:
                seat.state = State.IDLE
        with self._lock:
            seat.wake.wait_for(lambda: seat.job or self.closed.is_set(), seconds)
            return seat.job

    def briefed(self, seat: Seat, job: Job, brief: CompileSpec) -> bool:
        """Whether the worker should go on and run the job. If not, it is free."""
        with self._changing():
            job.brief = brief
            self._counts["prepare_seconds"] += time.monotonic() - seat.since
            if brief.base_verdict.status.scored and (job.order.built or not self.compilers.seats):
                return True
            self._release(seat)
            if not self.compilers.seats:
                self._ended.append((job, brief.base_verdict))
                return False
            self._share(brief, job, [self.workers.backlog.lane(kind, unbriefed=True) for kind in (True, False)])
        return False

    def finish(self, seat: Seat, job: Job, outcome: WorkerResult | Exception) -> None:
        with self._changing():
            self._release(seat)
            if isinstance(outcome, Exception):
                self._ended.append((job, outcome))
                return
            seat.held = outcome.held
            self._count(outcome.counts)
            if isinstance(outcome.result, BuildArtefacts):
                job.order = replace(job.order, built=outcome.result)
                self._route(job)
            else:
                self._counts["stopped_early"] += seat.compiles
                self._ended.append((job, outcome.result))

    def lose(self, seat: Seat, loss: WorkerLostError, begun: bool, replaced: bool) -> None:
        """Its job goes to another. A job that it had not begun loses no try."""
        if self.closed.is_set():  # then closing is what ended it
            return
        with self._changing():
            if job := seat.job:
                self._release(seat)
                self._retry(job, loss, begun)
            seat.state, seat.held = State.STARTING, frozenset()
            self._counts["restarts"] += replaced

    def set_aside(self, seat: Seat, reason: str) -> None:
        with self._changing():
            if seat.state is not State.ASIDE and not self.closed.is_set():
                log.warning("A %s is set aside: %s.", "compiler" if seat.compiles else "worker", reason.rstrip("."))
            seat.state, self._tier(seat).complaint = State.ASIDE, reason

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._dispatch(self.workers)
            self._dispatch(self.compilers)
            ended, self._ended = self._ended, []
        for job, result in ended:
            self._settle(job, result)

    def _route(self, job: Job, first: bool = False) -> None:
        if job.cancelled:
            return
        job.brief = self._briefs.get(job.order.task.hash) or job.brief
        if job.brief and not job.brief.base_verdict.status.scored:
            self._ended.append((job, job.brief.base_verdict))
        elif job.order.built or not self.compilers.seats:
            self.workers.backlog.lane(job.evaluation).add(job, first)
        elif job.brief:
            self.compilers.backlog.lane(job.evaluation).add(job, first)
        else:  # in a lane of its own, or the compilers would stand idle until every run before it is done
            self.workers.backlog.lane(job.evaluation, unbriefed=True).add(job, first)

    def _share(self, brief: CompileSpec, job: Job, lanes: list[Lane]) -> None:
        """With the job, and those for the same task in these lanes."""
        self._briefs.put(task := job.order.task.hash, brief)
        for waiting in (job, *(other for lane in lanes for other in lane.drain(task))):
            self._route(waiting)

    def _dispatch(self, tier: Tier) -> None:
        if tier.backlog and all(seat.state is State.ASIDE for seat in tier.seats):
            jobs = [job for lane in tier.backlog.lanes.values() for job in lane.drain()]
            self._ended += [
                (job, infra_verdict(job.order.task, f"no worker is left: {tier.complaint}")) for job in jobs
            ]
        idle = [seat for seat in tier.seats if seat.state is State.IDLE]
        while idle and tier.backlog and not self.closed.is_set() and (tier is self.workers or self._wants_builds()):
            at, job = tier.backlog.next_lane().take([seat.held for seat in idle], [seat.held for seat in tier.seats])
            seat = idle.pop(at)
            seat.state, seat.job, seat.since = State.BUSY, job, time.monotonic()
            seat.held |= set() if seat.compiles else {job.order.task.hash}
            self._counts["wait_seconds"] += seat.since - job.since
            seat.wake.notify()

    def _wants_builds(self) -> bool:
        built = sum(len(self.workers.backlog.lane(evaluation)) for evaluation in (True, False))
        return built < BUILT_AHEAD * len(self.workers.seats)

    def _retry(self, job: Job, loss: WorkerLostError, begun: bool) -> None:
        killed = begun and loss.killed and not job.order.refusal
        job.kills += killed
        job.task_kills += (by_task := isinstance(loss, DeadlyTaskError))
        job.faults += begun and not (killed or by_task)
        if job.task_kills >= TRIES:
            task = job.order.task.hash
            words = f"The task is unusable: its own code brought down the grader's worker {TRIES} times."
            lanes = [*self.workers.backlog.lanes.values(), *self.compilers.backlog.lanes.values()]
            self._share(CompileSpec(Verdict(status=Status.TASK_ERROR, feedback=words, task_hash=task)), job, lanes)
        elif job.kills >= TRIES and job.brief:
            words = f"Runtime error. It brought down the grader's worker each of the {TRIES} times that it ran."
            self._counts["blamed"] += 1
            self._ended.append((job, replace(job.brief.base_verdict, status=Status.RUNTIME_ERROR, feedback=words)))
        elif job.faults >= TRIES:
            self._ended.append((job, infra_verdict(job.order.task, loss)))
        else:
            self._counts["retries"] += begun
            self._route(job, first=True)

    def _release(self, seat: Seat) -> None:
        self._counts["device_seconds"] += 0 if seat.compiles else time.monotonic() - seat.since
        seat.state, seat.job = State.IDLE, None

    def _count(self, counts: Mapping[str, float]) -> None:
        for name, count in counts.items():
            self._counts[name] += count

    def _tier(self, seat: Seat) -> Tier:
        return self.compilers if seat.compiles else self.workers
