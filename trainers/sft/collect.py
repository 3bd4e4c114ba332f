"""`kernelgym collect`: recording a teacher model's episodes on the training tasks."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing
from itertools import islice

import httpx

from kernelgym.errors import UserError
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from trainers.inference.endpoint import EndpointPolicy
from trainers.launch.plan import Plan
from trainers.rl.envs import Envs
from trainers.rl.rollout import Rollout
from trainers.rl.task_filter import TaskFilter
from trainers.rl.task_sampler import task_order
from trainers.run.concurrency import gather_or_cancel
from trainers.run.episodes import episode_files, read_episodes, save_episodes
from trainers.run.folder import RunFolder
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.monitor import Monitor
from trainers.run.signals import deferred_stop
from trainers.types import Episode, StopReason

EPISODES_IN_A_FILE = 16  # the most that a killed run loses, beside those under way
MIN_EPISODES = 16  # the share of infrastructure errors is taken of at least this many


def run_collection(plan: Plan) -> None:
    config = plan.config
    with (
        closing(RunFolder(config, plan.resumed)) as folder,
        Monitor(config, folder, []) as monitor,
        open_pool(config.pool, config.grader, config.seed) as pool,
    ):
        count = min(config.collect.tasks or len(plan.train_tasks), len(plan.train_tasks))
        tasks = list(islice(task_order(plan.train_tasks, config.seed, 0), count))
        stored = (episode for file in episode_files(plan.folder, "collect").values() for episode in read_episodes(file))
        done = {episode.task_hash for episode in stored}
        left = [task for task in tasks if task.hash not in done]
        with deferred_stop() as stop, monitor.progress("Tasks", count) as advance:
            collector = _Collector(plan, pool, lambda new, note: advance(count - len(left) + new, note))
            try:
                asyncio.run(stop.interruptible(collector.run(iter(left))))
            finally:
                collector.flush()
        if collector.cut_off:
            monitor.say(f"{collector.cut_off} replies were cut off, by policy.max_reply_tokens or by the service.")
        if not left:
            monitor.say(f"All {count} tasks had their episodes already.")
        if collector.missed:
            monitor.say(f"{collector.missed} tasks got no whole, graded reply. --resume tries them again.")
        if not episode_files(plan.folder, "collect"):
            raise UserError(f"No episode was stored in {plan.folder}.")
        monitor.say(f"The episodes are in {plan.folder}. Next: kernelgym export {plan.folder}")


class _Collector:
    """Plays tasks against the endpoint, and stores their episodes a file at a time."""

    def __init__(self, plan: Plan, pool: BasePool, advance: Callable[[int, str], None]) -> None:
        self._plan, self._config, self._pool, self._advance = plan, plan.config, pool, advance
        self._unsaved: list[Episode] = []
        self._tasks = self._episodes = self._correct = self.missed = self.cut_off = 0
        self._stored = False
        self._infra_errors = InfraErrorLimit(self._config.train.max_infra_share, out_of=MIN_EPISODES)

    async def run(self, tasks: Iterator[Task]) -> None:
        config = self._config
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(httpx.AsyncClient(limits=httpx.Limits(max_connections=None)))
            envs = stack.enter_context(closing(Envs(config)))
            policy = EndpointPolicy(config.policy, http)
            rollout = Rollout(policy, self._pool, self._plan.prompts, config.env.max_turns, 1, envs, evaluation=True)
            task_filter = TaskFilter(self._pool, policy, self._plan.prompts)
            # Twice the endpoint's concurrency, so that it stays busy while replies are graded.
            workers = -(-2 * config.policy.api.concurrency // config.collect.samples)
            await gather_or_cancel(self._worker(tasks, rollout, task_filter) for _ in range(workers))
        if policy.overflow and not self._stored:
            raise UserError(
                f"No first prompt fits. Lower policy.max_reply_tokens? The endpoint says: {policy.overflow}"
            )

    def flush(self) -> None:
        if self._unsaved:
            number = max(episode_files(self._plan.folder, "collect"), default=0) + 1
            save_episodes(self._plan.folder, f"collect-{number}", self._unsaved)
            self._unsaved = []

    async def _worker(self, tasks: Iterator[Task], rollout: Rollout, task_filter: TaskFilter) -> None:
        config = self._config
        for task in tasks:
            seed = derive_seed(config.seed, "collect", task.hash)
            self._take(
                await rollout.run(await task_filter.usable([task]), config.collect.samples, seed, 0, config.eval.top_p)
            )

    def _take(self, group: list[Episode]) -> None:
        self._tasks += 1
        self._episodes += len(group)
        self._correct += sum(any(verdict.correct for verdict in episode.verdicts) for episode in group)
        turns = [turn for episode in group for turn in episode.turns]
        self.cut_off += sum(turn.stop is not StopReason.END for turn in turns)
        if any(turn.verdict and turn.verdict.status.scored and turn.stop is StopReason.END for turn in turns):
            self._unsaved += group
            self._stored = True
        elif group:
            self.missed += 1
        if len(self._unsaved) >= EPISODES_IN_A_FILE:
            self.flush()
        self._infra_errors.count(group)
        self._advance(self._tasks, f"{self._correct} of {self._episodes} new episodes have a correct kernel")
