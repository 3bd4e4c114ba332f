"""Keeps unusable tasks out of a run. Each is tried when it first comes up, since a set may have 72,000."""

import logging
from collections.abc import Sequence

from kernelgym.envs.prompts import Prompts
from kernelgym.errors import InfraError
from kernelgym.pool.pool import Pool
from kernelgym.tasks import Task
from kernelgym.text import printable
from rewards.verdict import Status, Verdict
from trainers.policies.base import Policy
from trainers.records import Episode
from trainers.rollout import graded

log = logging.getLogger(__name__)
NAMED = 20
TOO_LONG = "Its prompt does not fit in the context."


def unusable_because(verdict: Verdict) -> str | None:
    """What the verdict on an empty reply shows to be wrong with its task."""
    if verdict.status is Status.TASK_ERROR:
        return verdict.feedback or "It is broken."
    if verdict.status.scored and not verdict.checked_size:
        return "It is too large for the simulator, even when shrunk."
    return None


class Screen:
    def __init__(self, pool: Pool, policy: Policy | None = None, prompts: Prompts | None = None) -> None:
        self.unusable: set[str] = set()
        self.tried: set[str] = set()
        self._pool, self._policy, self._prompts = pool, policy, prompts

    async def usable(self, tasks: Sequence[Task]) -> list[Task]:
        new = {task.hash: task for task in tasks if task.hash not in self.tried}
        if new and self._policy:
            await self._policy.make_way()
        # An empty reply makes a worker prepare the task, and runs nothing else.
        verdicts = await graded([self._pool.submit(task, "") for task in new.values()])
        for task, verdict in zip(new.values(), verdicts, strict=True):
            if reason := unusable_because(verdict):
                self._drop(task, reason)
            elif self._policy and self._prompts and not self._policy.fits(self._prompts.opening(task)):
                self._drop(task, TOO_LONG)
            self.tried.add(task.hash)
        return [task for task in tasks if task.hash not in self.unusable]

    def review(self, episodes: Sequence[Episode], max_infra_share: float) -> None:
        """Drop tasks that turn out to be unusable, and stop if the grader fails too often."""
        for episode in episodes:
            if not episode.turns:
                self._drop(episode.task, TOO_LONG)
            elif episode.turns[-1].verdict.status is Status.TASK_ERROR:
                self._drop(episode.task, episode.turns[-1].verdict.feedback)
        failures = [t.verdict for e in episodes for t in e.turns if t.verdict.status is Status.INFRA_ERROR]
        if len(failures) > max_infra_share * len(episodes):
            raise InfraError(f"{len(failures)} of {len(episodes)} episodes could not be graded. {failures[0].feedback}")

    def _drop(self, task: Task, reason: str) -> None:
        if task.hash not in self.unusable:
            self.unusable.add(task.hash)
            if len(self.unusable) <= NAMED:
                log.warning("Skipping the task '%s'. %s", printable(task.name), reason)
