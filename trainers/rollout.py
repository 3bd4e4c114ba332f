"""Episodes from a policy and the environment. Training, evaluation and data collection all use this."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.pool.pool import Pool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.verdict import Verdict
from trainers.config import Config
from trainers.history import History
from trainers.policies.base import Policy, Question
from trainers.records import Chat, Episode, Turn
from trainers.stopping import together


async def graded(futures: Sequence[Future[Verdict]]) -> list[Verdict]:
    """Wait for verdicts. If the wait is cancelled, so are their jobs, which would otherwise stay queued."""
    return await asyncio.gather(*map(asyncio.wrap_future, futures))


@dataclass
class Waits:
    """Seconds, summed over turns."""

    turns: int = 0
    generating: float = 0.0
    grading: float = 0.0


@dataclass(frozen=True)
class Rollout:
    """Episodes go through their turns in cohorts, each at its own pace.

    A `cohort` of 1 has no barrier. An engine that samples in fixed batches wants a batch, and one that shares a GPU
    with the grader needs None: a single cohort, so that the two take turns.
    """

    policy: Policy
    pool: Pool
    prompts: Prompts
    max_turns: int
    cohort: int | None = 1
    history: History | None = None  # by default, the policy sees every turn
    evaluation: bool = False  # every trial is run, whatever training leaves out

    def for_evaluation(self, config: Config) -> "Rollout":
        history = None if config.eval.history == "all" else History(config.eval, config.reward)
        return replace(self, max_turns=config.eval.turns or config.env.max_turns, history=history, evaluation=True)

    async def run(
        self, tasks: Sequence[Task], samples: int, seed: int, version: int, top_p: float = 1, waits: Waits | None = None
    ) -> list[Episode]:
        """`samples` episodes for each task, in the order of the tasks."""
        dialogues = (Dialogue(task, self.pool, self.prompts, self.max_turns) for task in tasks for _ in range(samples))
        plays = [_Play(index, dialogue) for index, dialogue in enumerate(dialogues)]
        size, waits = self.cohort or len(plays) or 1, waits or Waits()
        await together(
            self._play(plays[at : at + size], seed, version, top_p, waits) for at in range(0, len(plays), size)
        )
        return [Episode(p.dialogue.task, p.index // samples, tuple(p.turns), not p.dialogue.over) for p in plays]

    async def _play(self, plays: list["_Play"], seed: int, version: int, top_p: float, waits: Waits) -> None:
        while plays:
            started = time.monotonic()
            questions = [Question(self._shown(p), derive_seed(seed, p.index, len(p.turns)), p.index) for p in plays]
            answers = await self.policy.answer(questions, top_p)
            await self.policy.make_way()
            answered = time.monotonic()
            sent = [
                (play, answer, play.dialogue.observation, play.dialogue.send(answer.text, self.evaluation))
                for play, answer in zip(plays, answers, strict=True)
                if answer
            ]
            await graded([future for *_, future in sent])
            for play, answer, observation, _ in sent:
                sampled = answer.prompt_ids, answer.reply_ids, answer.logprobs, answer.stop
                play.turns.append(Turn(*sampled, version, observation, answer.text, play.dialogue.receive()))
            waits.turns += len(sent)
            waits.generating += len(sent) * (answered - started)
            waits.grading += len(sent) * (time.monotonic() - answered)
            plays = [play for play, *_ in sent if not play.dialogue.over]

    def _shown(self, play: "_Play") -> Chat:
        if not self.history:
            return play.dialogue.messages
        verdicts = [turn.verdict for turn in play.turns]
        return self.history.shown(play.dialogue.messages, verdicts, lambda chat: self.policy.fits(chat, True))


@dataclass
class _Play:
    index: int
    dialogue: Dialogue
    turns: list[Turn] = field(default_factory=list)
