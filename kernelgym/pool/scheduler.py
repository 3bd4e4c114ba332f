"""The scheduler: it queues each job for the stage that the job asks for, and leases it a worker or a compiler."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from kernelgym.grader.blame import TryFailedError, WorkerLostError, describe_failure
from kernelgym.grader.cache import Recent
from kernelgym.grader.messages import CompileSpec, infra_verdict
from kernelgym.pool.base import Counters
from kernelgym.pool.handles import Handle, State, WorkerHandle
from kernelgym.pool.job_queue import AffinityQueue, Job, Stage
from kernelgym.tasks import Task
from rewards.plugins import PluginError
from rewards.verdict import Verdict

log = logging.getLogger(__name__)
MAX_SPECS = 4096
BUILT_AHEAD = 16  # compiled jobs that may wait for each worker; each holds its artefacts in memory


class Tier:
    """All workers, or all compilers, with the jobs that wait for them.

    Each stage has one queue for training and one for evaluation. The queues take turns, so that none starves another.
    """

    def __init__(self, name: str, *stages: Stage) -> None:
        self.name = name
        self.queues = {key: AffinityQueue() for key in product(stages, (False, True))}
        self.handles: list[Handle] = []
        self.last_quarantine = ""  # its reason

    def waiting(self, stage: Stage | None = None) -> int:
        """Count the jobs that wait, for any stage or for one."""
        return sum(len(queue) for (its_stage, _), queue in self.queues.items() if stage in (None, its_stage))

    def next_queue(self) -> AffinityQueue:
        key = next(key for key, queue in self.queues.items() if queue)
        self.queues[key] = self.queues.pop(key)  # to the back
        return self.queues[key]


class Scheduler:
    """Matches waiting jobs with idle workers and compilers. `finish` is called once for each job that ends.

    One lock guards its state. The lock is never held while a job takes a step or a verdict is delivered.
    """

    def __init__(self, finish: Callable[[Job, Verdict | PluginError], None], counters: Counters) -> None:
        self.workers, self.compilers = Tier("worker", Stage.PREPARE, Stage.RUN), Tier("compiler", Stage.COMPILE)
        self.closed = threading.Event()
        self._finish, self._counters = finish, counters
        self._lock = threading.Lock()
        self._queues = self.workers.queues | self.compilers.queues
        self._specs = Recent[CompileSpec](MAX_SPECS)
        self._deferred: list[Callable[[], None]] = []  # calls to make once the lock is free

    def advance(self, job: Job, given: Handle | CompileSpec | None = None) -> None:
        """Run a job's next step on this thread. Then take back its lease, and queue it again or finish it."""
        outcome: Stage | Verdict | PluginError
        try:
            outcome = job.steps.send(given)
        except StopIteration as end:
            outcome = end.value
        except PluginError as error:
            outcome = error
        except Exception as error:  # noqa: BLE001 - a bug of ours must cost one verdict, and not a batch
            outcome = infra_verdict(job.task, describe_failure(error))
        with self._changing():
            failure, job.failure = job.failure, None
            if isinstance(given, Handle):
                self._release(given, failure)
            if isinstance(outcome, Stage):
                job.stage = outcome
                self._enqueue(job, first=failure is not None)
            else:
                self._end(job, outcome)

    def share(self, task: Task, spec: CompileSpec, stages: Iterable[Stage] = (Stage.PREPARE,)) -> CompileSpec:
        """Give a task's spec to its later jobs, and to those that wait for one of `stages`. Only a step calls this."""
        with self._lock:
            self._specs.put(task.hash, spec)
            for key in product(stages, (True, False)):
                for job in self._queues[key].drain(task):
                    self._enqueue(job)
        return spec

    def requeue(self, job: Job) -> None:
        """Move a waiting job that has been cancelled, or promoted to evaluation. A step that has begun runs on."""
        with self._changing():
            if job.queue:
                job.queue.remove(job)
                self._enqueue(job)

    def report(self) -> dict[str, float]:
        """Count the jobs that wait, and the workers and compilers in each state."""
        figures: dict[str, float] = {}
        with self._lock:
            for tier in self.workers, self.compilers:
                figures[f"{tier.name}s_queue"] = tier.waiting()
                for state in State:
                    figures[f"{tier.name}s_{state}"] = sum(handle.state is state for handle in tier.handles)
                now, usable = time.monotonic(), [h for h in tier.handles if h.state is not State.QUARANTINED]
                busy = (now - handle.busy_since if handle.state is State.BUSY else 0 for handle in usable)
                figures[f"{tier.name}s_all_busy_seconds"] = min(busy, default=0)
        return figures

    def close(self) -> None:
        self.closed.set()
        for handle in (*self.workers.handles, *self.compilers.handles):
            handle.inbox.put(None)

    def register(self, handle: Handle) -> None:
        with self._lock:
            self._tier(handle).handles.append(handle)

    def admit(self, handle: Handle) -> None:
        """Begin to give jobs to a worker or a compiler that has started."""
        with self._changing():
            handle.state = State.IDLE

    def lose(self, handle: Handle, job: Job | None) -> None:
        """Give up a worker that failed its ping. Its job had not begun, so that goes to another and loses no try."""
        with self._changing():
            if not handle.inbox.empty():  # a job arrived during the ping
                job = job or handle.inbox.get()
            self._release(handle, WorkerLostError("it failed its ping"))
            if job:
                self._enqueue(job, first=True)

    def quarantine(self, handle: Handle, reason: str) -> None:
        """Mark a worker that cannot work. While a whole tier is quarantined, its jobs get `infra_error`."""
        with self._changing():
            if handle.state is not State.QUARANTINED and not self.closed.is_set():
                log.warning("A %s is quarantined: %s.", self._tier(handle).name, reason.rstrip("."))
            handle.state, self._tier(handle).last_quarantine = State.QUARANTINED, reason

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Hold the lock for a change. Then hand out the jobs that can now start, and make the deferred calls."""
        with self._lock:
            yield
            if self.closed.is_set():
                return
            self._dispatch(self.workers)
            self._dispatch(self.compilers)
            calls, self._deferred = self._deferred, []
        for call in calls:
            call()

    def _enqueue(self, job: Job, first: bool = False) -> None:
        """Queue a job for its stage, unless it is cancelled or what is known of its task makes that needless."""
        spec = self._specs.get(job.task.hash)
        if job.cancelled:
            job.steps.close()
        elif spec and not spec.usable:
            self._end(job, spec.base_verdict)
        elif spec and job.stage is Stage.PREPARE:
            self._deferred.append(partial(self.advance, job, spec))
        else:
            self._queues[job.stage, job.evaluation].add(job, first)

    def _end(self, job: Job, result: Verdict | PluginError) -> None:
        job.steps.close()  # a future keeps its job alive, and need not keep the build artefacts
        self._deferred.append(partial(self._finish, job, result))

    def _dispatch(self, tier: Tier) -> None:
        """Lease the tier's idle members to its waiting jobs."""
        if not tier.waiting():
            return
        if all(handle.state is State.QUARANTINED for handle in tier.handles):
            for job in [job for queue in tier.queues.values() for job in queue.drain()]:
                self._end(job, infra_verdict(job.task, f"no worker is left: {tier.last_quarantine}"))
        if tier is self.compilers and self.workers.waiting(Stage.RUN) >= BUILT_AHEAD * len(self.workers.handles):
            return
        idle = [handle for handle in tier.handles if handle.state is State.IDLE]
        while idle and tier.waiting():
            job, handle = tier.next_queue().take(idle, tier.handles)
            idle.remove(handle)
            handle.state, handle.busy_since = State.BUSY, time.monotonic()
            if tier is self.workers:
                handle.held |= {job.task.hash}
            self._counters.add(wait_seconds=handle.busy_since - job.queued_at)
            handle.inbox.put(job)

    def _release(self, handle: Handle, failure: TryFailedError | None) -> None:
        """End a lease. A lost worker goes back to `STARTING`, which tells its supervisor to replace it."""
        if handle.state is State.BUSY and isinstance(handle, WorkerHandle):
            self._counters.add(device_seconds=time.monotonic() - handle.busy_since)
        handle.state = State.IDLE
        if failure:
            handle.held = frozenset()
        if isinstance(failure, WorkerLostError) and not self.closed.is_set():
            handle.state = State.STARTING
            self._counters.add(restarts=1)

    def _tier(self, handle: Handle) -> Tier:
        return self.workers if isinstance(handle, WorkerHandle) else self.compilers
