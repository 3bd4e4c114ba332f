"""Keeping unusable tasks out of a run."""

import logging
from collections.abc import Sequence

from kernelgym.envs.prompts import Prompts
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from kernelgym.text import printable
from rewards.verdict import Status, Verdict
from trainers.inference.base import Policy
from trainers.rl.rollout import wait_for_verdicts
from trainers.types import Episode

log = logging.getLogger(__name__)
MAX_WARNINGS = 20
TOO_LONG = "Its prompt does not fit in the context."


def unusable_because(verdict: Verdict) -> str | None:
    """Return why a task is unusable, given the verdict on an empty reply to it, or None if it is usable."""
    if verdict.status is Status.TASK_ERROR:
        return verdict.feedback or "It is broken."
    if verdict.status.scored and not verdict.checked_size:
        return "It is too large for the simulator, even when shrunk."
    return None


class TaskFilter:
    """Remembers which tasks are broken or too long.

    Each is tried when it first comes up, since a set may have 72,000.
    """

    def __init__(self, pool: BasePool, policy: Policy | None = None, prompts: Prompts | None = None) -> None:
        self.unusable: set[str] = set()
        self.tried: set[str] = set()
        self._pool, self._policy, self._prompts = pool, policy, prompts

    async def usable(self, tasks: Sequence[Task], training: bool = False) -> list[Task]:
        """Return the tasks that can be used, after trying those that are new.

        For `training`, a task is also unusable if zeros or a copy of an input would pass it.
        """
        new = {task.hash: task for task in tasks if task.hash not in self.tried}
        if new and self._policy:
            await self._policy.offload()
        # An empty reply makes a worker prepare the task, and runs nothing else.
        verdicts = await wait_for_verdicts([self._pool.submit(task, "", screen=training) for task in new.values()])
        for task, verdict in zip(new.values(), verdicts, strict=True):
            if reason := unusable_because(verdict):
                self._drop(task, reason)
            elif self._policy and self._prompts and not self._policy.fits(self._prompts.opening(task)):
                self._drop(task, TOO_LONG)
            self.tried.add(task.hash)
        return [task for task in tasks if task.hash not in self.unusable]

    def drop_unusable(self, episodes: Sequence[Episode]) -> None:
        """Mark the tasks that these episodes have shown to be broken or too long."""
        for episode in episodes:
            if not episode.turns:
                self._drop(episode.task, TOO_LONG)
            elif episode.verdicts[-1].status is Status.TASK_ERROR:
                self._drop(episode.task, episode.verdicts[-1].feedback)

    def _drop(self, task: Task, reason: str) -> None:
        if task.hash not in self.unusable:
            self.unusable.add(task.hash)
            if len(self.unusable) <= MAX_WARNINGS:
                log.warning("Skipping the task '%s'. %s", printable(task.name), reason)
