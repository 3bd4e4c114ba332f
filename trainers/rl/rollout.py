"""Playing episodes: the policy replies and the pool grades. Training, evaluation and collection all use this."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.scores import score
from rewards.verdict import Verdict
from trainers.config import Config
from trainers.inference.base import ChatRequest, Policy
from trainers.run.concurrency import gather_or_cancel
from trainers.types import Chat, Episode, Turn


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
    history: Config | None = None  # if set, its `eval.history` chooses the turns that the policy sees
    evaluation: bool = False  # the grader runs every trial, even those that training skips
    waits: WaitTimes = field(default_factory=WaitTimes)  # every turn that is played adds to it

    def for_evaluation(self, config: Config) -> "Rollout":
        """Return a copy with the evaluation's turns and history, and with every trial of the grader."""
        history = None if config.eval.history == "all" else config
        return replace(self, max_turns=config.eval.turns or config.env.max_turns, history=history, evaluation=True)

    async def run(
        self, tasks: Sequence[Task], samples: int, seed: int, version: int, top_p: float = 1
    ) -> list[Episode]:
        """Play `samples` episodes for each task, and return them in the order of the tasks."""
        dialogues = (Dialogue(task, self.pool, self.prompts, self.max_turns) for task in tasks for _ in range(samples))
        plays = [_EpisodeInProgress(index, dialogue) for index, dialogue in enumerate(dialogues)]
        size = self.cohort or len(plays) or 1
        await gather_or_cancel(
            self._play(plays[at : at + size], seed, version, top_p) for at in range(0, len(plays), size)
        )
        return [Episode(p.dialogue.task, p.index // samples, tuple(p.turns), not p.dialogue.over) for p in plays]

    async def _play(self, plays: list["_EpisodeInProgress"], seed: int, version: int, top_p: float) -> None:
        """Play one cohort's episodes to their ends."""
        while plays:
            started = time.monotonic()
            requests = [ChatRequest(self._shown(p), derive_seed(seed, p.index, len(p.turns)), p.index) for p in plays]
            completions = await self.policy.complete(requests, top_p)
            await self.policy.offload()
            generated = time.monotonic()
            sent = [
                (play, completion, play.dialogue.observation, play.dialogue.send(completion.text, self.evaluation))
                for play, completion in zip(plays, completions, strict=True)
                if completion
            ]
            await wait_for_verdicts([future for *_, future in sent])
            for play, completion, observation, _ in sent:
                sampled = completion.prompt_ids, completion.reply_ids, completion.logprobs, completion.stop
                play.turns.append(Turn(*sampled, version, observation, completion.text, play.dialogue.receive()))
            self.waits.turns += len(sent)
            self.waits.generating += len(sent) * (generated - started)
            self.waits.grading += len(sent) * (time.monotonic() - generated)
            plays = [play for play, *_ in sent if not play.dialogue.over]

    def _shown(self, play: "_EpisodeInProgress") -> Chat:
        if not self.history:
            return play.dialogue.messages
        verdicts = [turn.verdict for turn in play.turns]
        return shown_history(play.dialogue.messages, verdicts, lambda c: self.policy.fits(c, True), self.history)


@dataclass
class _EpisodeInProgress:
    index: int
    dialogue: Dialogue
    turns: list[Turn] = field(default_factory=list)


def shown_history(messages: Chat, verdicts: Sequence[Verdict], fits: Callable[[Chat], bool], config: Config) -> Chat:
    """Return the opening messages and the chosen turns with their feedback: as many as fit, but at least one."""
    start, chat = len(messages) - 2 * len(verdicts), messages
    scores = [score(verdict, config.reward) or 0.0 for verdict in verdicts]
    for count in range(min(config.eval.window, len(scores)), 0, -1):
        turns = choose_turns(scores, config.eval.history, count)
        chat = messages[:start] + [messages[start + 2 * turn + part] for turn in turns for part in (0, 1)]
        if fits(chat):
            break
    return chat


def choose_turns(scores: Sequence[float], kind: str, count: int) -> list[int]:
    """Return the indices of `count` turns, in order, as `eval.history` chooses them. Ties go to later turns."""
    turns = list(range(len(scores)))
    if kind == "best":
        return sorted(sorted(turns, key=scores.__getitem__)[-count:])
    windows = [turns[start : start + count] for start in range(max(len(turns) - count, 0) + 1)]
    return windows[-1] if kind == "last" else max(windows[::-1], key=lambda window: sum(scores[t] for t in window))
