"""`KernelGym-v0`: an episode is one task and a fixed number of attempts at it."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import gymnasium
from gymnasium.error import ResetNeeded

from kernelgym.config import EpisodeConfig, validate
from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.settings import Settings
from kernelgym.errors import UserError, suggest
from kernelgym.grader.extract import code_in
from kernelgym.pool.base import BasePool
from kernelgym.pool.borrowed import BorrowedPool
from kernelgym.pool.start import open_pool
from kernelgym.tasks import Task, TaskSource, load_tasks
from kernelgym.tasks.selection import find_task
from rewards.attempt import Attempt
from rewards.scores import check_score, score
from rewards.verdict import Verdict

Step = tuple[str, float, bool, bool, dict[str, Any]]
Reply = tuple[str, int | None]  # its text, and its tokens if they were counted
Action = TypeVar("Action")


class AnyText(gymnasium.spaces.Text):
    """The space of all strings. Gymnasium's `Text` would need a 300 MB character set to contain them all."""

    def __init__(self) -> None:
        super().__init__(max_length=256, min_length=0)  # these limit only what `sample` returns

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class _Settings(Settings, EpisodeConfig):
    """The keyword arguments of `gymnasium.make`."""

    tasks: None = None  # never set here; listed so that the error for a misspelt key can suggest it
    unscored_reward: float | None = None  # for a turn that the task or the grader failed. None gives NaN
    evaluation: bool = False  # run every trial and time every workload, even those that the pool skips in training


class EnvCore:
    """What all the environments share: the tasks, the prompts, the pool and the scoring.

    The settings `pool` and `prompt` may be an open pool and ready `Prompts`, which many environments can then share.
    """

    def __init__(
        self, tasks: TaskSource | None, settings: dict[str, Any], num_envs: int, with_tools: bool = False
    ) -> None:
        pool = settings.pop("pool") if hasattr(settings.get("pool"), "submit") else None
        prompts = settings.pop("prompt") if isinstance(settings.get("prompt"), Prompts) else None
        self.config = config = validate(_Settings, settings)
        check_score(config.reward, config.grader.baseline)
        self._tasks = None if tasks is None else load_tasks(tasks)
        prompts = prompts or Prompts.under(config.prompt, config.grader, config.pool)
        self.prompts: Prompts = prompts.with_tools(config) if with_tools else prompts
        self.pool = BorrowedPool(pool) if pool else open_pool(config.pool, config.grader, config.seed, num_envs)

    def choose(self, wanted: Task | str | None, rng: Any) -> Task:
        """Return the wanted task, or a random one."""
        if isinstance(wanted, Task):
            return wanted
        self._tasks = tasks = self._tasks or load_tasks("builtin")
        return tasks[int(rng.integers(len(tasks)))] if wanted is None else find_task(tasks, str(wanted))

    def start(self, wanted: Task | str | None, rng: Any) -> tuple[Dialogue, dict[str, Any]]:
        """Start an episode without tools. Return its dialogue and the `info` of `reset`."""
        dialogue = Dialogue(self.choose(wanted, rng), self.pool, self.prompts, self.config.max_turns)
        # The observation is plain text, so `info` also gives the messages with their roles, such as `system`.
        messages = [dict(message) for message in dialogue.messages]
        return dialogue, {"task": dialogue.task.name, "turn": 0, "messages": messages}

    def step(self, dialogues: Sequence[Dialogue], actions: Sequence[str], noted: Reply | None = None) -> list[Step]:
        """Grade one reply for each dialogue, in parallel.

        If the call is interrupted, the replies are cancelled and every dialogue stays at its current turn.
        """
        try:
            pairs = list(zip(dialogues, actions, strict=True))
            for future in [dialogue.send(action, self.config.evaluation) for dialogue, action in pairs]:
                future.result()
            return [self._finish(dialogue, action, noted) for dialogue, action in pairs]
        finally:
            for dialogue in dialogues:
                dialogue.cancel()

    def scored(self, observation: str, verdict: Verdict, attempt: Attempt, over: bool, info: dict[str, Any]) -> Step:
        """Return the step for a graded attempt."""
        info = info | {"verdict": verdict.to_dict(), "code": attempt.code}
        reward = score(verdict, self.config.reward, attempt)
        if reward is None:  # the policy is not at fault, so a reward of 0 would be wrong
            unscored = self.config.unscored_reward
            return observation, math.nan if unscored is None else unscored, False, True, info
        return observation, reward, over, False, info

    def _finish(self, dialogue: Dialogue, action: str, noted: Reply | None) -> Step:
        verdict, (reply, tokens) = dialogue.receive(), noted or (action, None)
        attempt = Attempt.of(reply, code_in(action), tokens, dialogue.turn)
        info = {"task": dialogue.task.name, "turn": dialogue.turn}
        return self.scored(dialogue.observation, verdict, attempt, dialogue.over, info)


def check_options(options: dict[str, Any] | None, *known: str) -> dict[str, Any]:
    """Return the options of `reset`, and raise if one is not in `known`."""
    for name in options or {}:
        if name not in known:
            raise UserError(f"reset() has no option '{name}'. {suggest(name, known)}")
    return options or {}


def check_step(dialogue: Dialogue | None, action: object) -> Dialogue:
    """Return the dialogue, and raise if no episode is running or the action is not text."""
    if dialogue is None or dialogue.over:
        raise ResetNeeded("No episode is running. Call reset() first.")
    if not isinstance(action, str):
        raise UserError(f"An action is the model's reply as a str, but got {type(action).__name__}.")
    return dialogue


class BaseEnv(gymnasium.Env[str, Action]):
    """What `KernelGym-v0` and `KernelAgent-v0` offer beyond Gymnasium's interface. Reach it through `env.unwrapped`."""

    tools: tuple[dict[str, Any], ...] = ()  # their JSON schemas
    _core: EnvCore
    _reply: Reply | None = None

    @property
    def prompts(self) -> Prompts:
        return self._core.prompts

    @property
    def pool(self) -> BasePool:
        return self._core.pool

    def note_reply(self, text: str, tokens: int | None = None) -> None:
        """Give the model's whole reply, and its length, for the next step. Without this, both come from the action."""
        self._reply = text, tokens

    def pool_metrics(self) -> dict[str, float]:
        """Return the pool's metrics, which `docs/pool.md` lists. Counts start again at each call."""
        return self._core.pool.metrics()

    def close(self) -> None:
        self._core.pool.close()

    def _take_reply(self) -> Reply | None:
        reply, self._reply = self._reply, None
        return reply


class KernelEnv(BaseEnv[str]):
    """The Gymnasium environment `KernelGym-v0`, in which a policy makes several attempts at one task.

    An observation is the next user message, and an action is the reply. `docs/environment.md` lists the settings.
    """

    def __init__(self, tasks: TaskSource | None = None, render_mode: None = None, **settings: Any) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._core = EnvCore(tasks, settings, num_envs=1)
        self._dialogue: Dialogue | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._reply = None
        self._dialogue, info = self._core.start(check_options(options, "task").get("task"), self.np_random)
        return self._dialogue.observation, info

    def step(self, action: str) -> Step:
        return self._core.step([check_step(self._dialogue, action)], [action], self._take_reply())[0]
