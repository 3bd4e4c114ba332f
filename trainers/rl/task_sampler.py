"""Choosing the training tasks of each step."""

import random
from collections.abc import Iterator, Sequence
from itertools import count
from statistics import fmean

from kernelgym.errors import UserError
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from trainers.config import Config
from trainers.rl.task_filter import TaskFilter
from trainers.run.checkpoints import TaskSamplerState
from trainers.types import Episode

MIN_KEEP_PROBABILITY = 0.1  # so that a task which was too hard comes up again
NONE_USABLE = "No training task is usable: each is broken, or too long for policy.max_context_tokens."


def task_order(tasks: Sequence[Task], seed: int, start: int) -> Iterator[Task]:
    """Yield shuffled epochs without end, from position `start`. The task at a position depends only on the seed."""
    first, offset = divmod(start, len(tasks))
    for epoch in count(first):
        shuffled = random.Random(derive_seed(seed, "epoch", epoch)).sample(tasks, len(tasks))
        yield from shuffled[offset if epoch == first else 0 :]


def keep_probability(pass_rate: float) -> float:
    """Return the chance that the curriculum takes a task. It is highest at a pass rate of a half."""
    return max(1 - 2 * abs(pass_rate - 0.5), MIN_KEEP_PROBABILITY)


class TaskSampler:
    """Draws tasks in shuffled epochs. It skips unusable ones, and with a curriculum those too easy or too hard."""

    def __init__(self, tasks: Sequence[Task], task_filter: TaskFilter, config: Config, state: TaskSamplerState) -> None:
        self._tasks, self.filter, self._seed, self._curriculum = (
            tasks,
            task_filter,
            config.seed,
            config.tasks.curriculum,
        )
        self._position, self._pass_rates = state.position, dict(state.pass_rates)
        self._order = task_order(tasks, config.seed, state.position)
        task_filter.tried.update(state.tried)
        task_filter.unusable.update(state.unusable)

    def state(self) -> TaskSamplerState:
        tried, unusable = sorted(self.filter.tried), sorted(self.filter.unusable)
        return TaskSamplerState(position=self._position, pass_rates=self._pass_rates, tried=tried, unusable=unusable)

    async def take(self, wanted: int) -> list[Task]:
        batch: list[Task] = []
        while len(batch) < wanted:
            if all(task.hash in self.filter.unusable for task in self._tasks):
                raise UserError(NONE_USABLE)
            batch += await self.filter.usable([self._next() for _ in range(wanted - len(batch))], training=True)
        return batch

    def observe(self, group: Sequence[Episode]) -> None:
        """Update the task's pass rate to the mean of its old value and this group's rate."""
        passes = [verdict.correct for episode in group for verdict in episode.verdicts if verdict.status.scored]
        if self._curriculum and passes:
            rate, key = fmean(passes), group[0].task.hash
            self._pass_rates[key] = (self._pass_rates.get(key, rate) + rate) / 2

    def _next(self) -> Task:
        while True:
            task, self._position = next(self._order), self._position + 1
            chance = keep_probability(self._pass_rates.get(task.hash, 0.5)) if self._curriculum else 1
            if random.Random(derive_seed(self._seed, "curriculum", self._position)).random() < chance:
                return task
