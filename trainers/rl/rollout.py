"""Playing episodes in the Gymnasium environment. Training, evaluation, collection and search all use this."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from kernelgym.envs.prompts import Prompts
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.verdict import Verdict
from trainers.config import Config, EvalConfig
from trainers.inference.base import ChatCompletion, ChatRequest, Policy
from trainers.rl.envs import Envs
from trainers.rl.history import shown_history
from trainers.rl.playing import EpisodeInProgress
from trainers.run.concurrency import gather_or_cancel
from trainers.types import Episode, as_ids


async def wait_for_verdicts(futures: Sequence[Future[Verdict]]) -> list[Verdict]:
    """Wait for verdicts. If the wait is cancelled, so are their jobs, which would otherwise stay queued."""
    return await asyncio.gather(*map(asyncio.wrap_future, futures))


@dataclass
class WaitTimes:
    """The seconds that turns spent waiting for generation and for grading, summed over `turns` turns."""

    turns: int = 0
    generating: float = 0.0
    grading: float = 0.0


@dataclass(frozen=True)
class Rollout:
    """Plays episodes with one policy and one pool.

    A cohort is a set of episodes that take each turn together, and `cohort` is its size. At 1, no episode waits for
    another. An engine that samples in fixed batches wants its batch size. None puts all episodes in one cohort, so that
    a sampler and a grader on the same GPU take turns.
    """

    policy: Policy
    pool: BasePool
    prompts: Prompts
    max_turns: int
    cohort: int | None = 1
    envs: Envs = field(default_factory=Envs)
    history: EvalConfig | None = None  # if set, it chooses the attempts that the policy sees
    evaluation: bool = False  # the grader runs every trial, even those that training skips
    waits: WaitTimes = field(default_factory=WaitTimes)  # every turn that is played adds to it

    def for_evaluation(self, config: Config) -> "Rollout":
        """Return a copy with the evaluation's turns and history, and with every trial of the grader."""
        history = None if config.eval.history == "all" else config.eval
        return replace(self, max_turns=config.eval.turns or config.env.max_turns, history=history, evaluation=True)

    async def run(
        self, tasks: Sequence[Task], samples: int, seed: int, version: int, top_p: float = 1, starts: Sequence[str] = ()
    ) -> list[Episode]:
        """Play `samples` episodes for each task, and return them in order. Workspaces begin with `starts`."""
        count, starts = len(tasks) * samples, starts or [""] * len(tasks)
        size = self.cohort or count or 1
        # An environment's `step` blocks until the pool answers, so each needs a thread.
        threads = ThreadPoolExecutor(count or 1, "episode")
        try:
            with self.envs.lend(count, self.pool, self.prompts, self.max_turns, self.evaluation) as envs:
                with self.envs.blaming_plugins():
                    seeds = (derive_seed(seed, "env", at) for at in range(count))
                    plays = [
                        EpisodeInProgress(
                            at, env, tasks[at // samples], next(seeds), self.max_turns, starts[at // samples]
                        )
                        for at, env in enumerate(envs)
                    ]
                await gather_or_cancel(
                    self._play(plays[at : at + size], threads, seed, version, top_p) for at in range(0, count, size)
                )
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [play.result(play.index // samples) for play in plays]

    async def _play(
        self, plays: list[EpisodeInProgress], threads: Executor, seed: int, version: int, top_p: float
    ) -> None:
        """Play one cohort's episodes to their ends."""
        while plays:
            started = time.monotonic()
            completions = await self.policy.complete([self._request(play, seed) for play in plays], top_p)
            await self.policy.offload()
            generated, loop = time.monotonic(), asyncio.get_running_loop()
            pairs = zip(plays, completions, strict=True)
            await asyncio.gather(*(loop.run_in_executor(threads, self._step, *pair, version) for pair in pairs))
            replies = sum(map(bool, completions))
            self.waits.turns += replies
            self.waits.generating += replies * (generated - started)
            self.waits.grading += replies * (time.monotonic() - generated)
            plays = [play for play in plays if not play.over]

    def _step(self, play: EpisodeInProgress, completion: ChatCompletion | None, version: int) -> None:
        with self.envs.blaming_plugins():
            if completion:
                play.reply(completion, version)
            else:
                play.stop()

    def _request(self, play: EpisodeInProgress, seed: int) -> ChatRequest:
        messages, tools = play.messages, play.tools
        if self.history:
            messages = shown_history(
                play.opening, play.turns, play.exchanges, lambda chat: self.policy.fits(chat, True, tools), self.history
            )
        earlier = as_ids(play.turns[-1].prompt_ids) + as_ids(play.turns[-1].reply_ids) if play.turns else ()
        return ChatRequest(messages, derive_seed(seed, play.index, len(play.turns)), play.index, tools, earlier)
