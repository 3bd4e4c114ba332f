"""Jobs that wait, and which worker gets which. No choice costs more as the queue grows."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice

from kernelgym.grader.messages import CompileSpec, GradeRequest

MAX_OVERTAKES = 32  # of the oldest job, by jobs that suit a worker better
LOOK_AHEAD = 128  # tasks


@dataclass(eq=False)
class Job:
    order: GradeRequest
    key: Hashable
    evaluation: bool
    brief: CompileSpec | None = None
    cancelled: bool = False
    kills: int = 0  # workers that died while it ran
    task_kills: int = 0  # sound workers that died in its task's own code
    faults: int = 0  # tries that failed in any other way
    lane: "Lane | None" = None  # where it waits
    since: float = field(default_factory=time.monotonic)

    @property
    def is_retried(self) -> bool:
        return bool(self.kills or self.faults)


class Lane:
    """First come, first served, except that a worker prefers the tasks that it has prepared."""

    def __init__(self) -> None:
        self._jobs: OrderedDict[Job, None] = OrderedDict()
        self._by_task: OrderedDict[str, OrderedDict[Job, None]] = OrderedDict()
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job, first: bool = False) -> None:
        for jobs in self._jobs, self._by_task.setdefault(job.order.task.hash, OrderedDict()):
            jobs[job] = None
            jobs.move_to_end(job, last=not first)
        job.lane, job.since = self, time.monotonic()
        if first:
            self._overtakes = MAX_OVERTAKES

    def remove(self, job: Job) -> None:
        task, job.lane = job.order.task.hash, None
        del self._jobs[job], self._by_task[task][job]
        if not self._by_task[task]:
            del self._by_task[task]

    def drain(self, task: str | None = None) -> list[Job]:
        jobs = list(self._by_task.get(task, ()) if task else self._jobs)
        for job in jobs:
            self.remove(job)
        return jobs

    def take(self, idle: Sequence[Set[str]], everyone: Sequence[Set[str]]) -> tuple[int, Job]:
        """A job, and its taker's place in `idle`. Each worker is given as the tasks that it holds."""
        oldest = next(iter(self._jobs))
        job = oldest if self._overtakes >= MAX_OVERTAKES else self._best(idle, everyone) or oldest
        self._overtakes = 0 if job is oldest else self._overtakes + 1
        self.remove(job)
        return min(range(len(idle)), key=lambda at: (job.order.task.hash not in idle[at], len(idle[at]))), job

    def _best(self, idle: Sequence[Set[str]], everyone: Sequence[Set[str]]) -> Job | None:
        """One whose task an idle worker holds, or else one that no busy worker would be quicker at."""
        tasks = [task for held in idle for task in held if task in self._by_task]
        if not tasks:
            unheld = (task for task in islice(self._by_task, LOOK_AHEAD) if not any(task in held for held in everyone))
            tasks = list(islice(unheld, 1))
        return min((next(iter(self._by_task[task])) for task in tasks), key=lambda job: job.since, default=None)


class Backlog:
    """Lanes take turns, so that none starves another."""

    def __init__(self) -> None:
        self.lanes: OrderedDict[Hashable, Lane] = OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self.lanes.values()))

    def lane(self, evaluation: bool, unbriefed: bool = False) -> Lane:
        if (name := (evaluation, unbriefed)) not in self.lanes:
            self.lanes[name] = Lane()
        return self.lanes[name]

    def next_lane(self) -> Lane:
        name = next(name for name, lane in self.lanes.items() if lane)
        self.lanes.move_to_end(name)
        return self.lanes[name]
