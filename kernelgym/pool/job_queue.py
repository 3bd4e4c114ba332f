"""Jobs, and the queue that decides which worker gets which. No choice costs more as the queue grows."""

import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import islice
from typing import Any

from kernelgym.grader.blame import TryFailedError
from kernelgym.pool.handles import Handle
from kernelgym.tasks import Task
from rewards.verdict import Verdict

MAX_OVERTAKES = 32  # how often the oldest job may be passed by jobs that suit a worker better
LOOK_AHEAD = 128  # how many waiting tasks are searched for one that no worker has prepared


class Stage(IntEnum):
    """What a job waits for: a worker to prepare its task, a compiler, or a worker to run it."""

    PREPARE = auto()
    COMPILE = auto()
    RUN = auto()


Steps = Generator[Stage, Any, Verdict]


@dataclass(eq=False, slots=True)
class Job:
    """The grading of one program on one task, for all who have submitted that program."""

    task: Task
    key: Hashable  # in the verdict cache
    evaluation: bool
    cached: bool = True  # whether its verdict is kept
    steps: Steps = field(init=False)  # its run of `Pool._grade`
    stage: Stage = field(init=False)  # where `steps` has stopped
    waiters: dict[Future[Any], Callable[[Verdict], Any]] = field(
        default_factory=dict
    )  # each with how to fit the verdict
    cancelled: bool = False
    failure: TryFailedError | None = None  # of the step that is just ending
    queue: "AffinityQueue | None" = None  # where it waits
    queued_at: float = 0.0


class AffinityQueue:
    """A first-come, first-served queue, except that a worker prefers jobs whose task it has already prepared."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()
        self._by_task: OrderedDict[str, OrderedDict[Job, None]] = OrderedDict()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job, first: bool) -> None:
        """Queue a job at the back or, with `first`, at the front, where nothing overtakes it."""
        for jobs in self._jobs, self._by_task.setdefault(job.task.hash, OrderedDict()):
            jobs[job] = None
            jobs.move_to_end(job, last=not first)
        job.queue, job.queued_at = self, time.monotonic()
        if first:
            self._overtakes = MAX_OVERTAKES

    def remove(self, job: Job) -> None:
        task, job.queue = job.task.hash, None
        del self._jobs[job], self._by_task[task][job]
        if not self._by_task[task]:
            del self._by_task[task]

    def drain(self, task: Task | None = None) -> list[Job]:
        """Remove and return every job, or those of one task."""
        jobs = list(self._by_task.get(task.hash, ()) if task else self._jobs)
        for job in jobs:
            self.remove(job)
        return jobs

    def take(self, idle: Sequence[Handle], everyone: Sequence[Handle]) -> tuple[Job, Handle]:
        """Remove the next job. It goes to an idle worker that has its task, or else to the one with fewest tasks."""
        oldest = next(iter(self._jobs))
        job = oldest if self._overtakes >= MAX_OVERTAKES else self._best(idle, everyone) or oldest
        self._overtakes = 0 if job is oldest else self._overtakes + 1
        self.remove(job)
        return job, min(idle, key=lambda handle: (job.task.hash not in handle.held, len(handle.held)))

    def _best(self, idle: Sequence[Handle], everyone: Sequence[Handle]) -> Job | None:
        """Find a job whose task an idle worker has prepared, or else one whose task no worker has."""
        tasks = [task for handle in idle for task in handle.held if task in self._by_task]
        if not tasks:
            ahead = islice(self._by_task, LOOK_AHEAD)
            tasks = list(islice((task for task in ahead if not any(task in one.held for one in everyone)), 1))
        return min((next(iter(self._by_task[task])) for task in tasks), key=lambda job: job.queued_at, default=None)
