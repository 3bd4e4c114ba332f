"""`KernelGym-v0`: an episode is one task and a fixed number of attempts at it."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.error import ResetNeeded

from kernelgym.config import EnvConfig, validate
from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.prompts import Prompts
from kernelgym.envs.settings import Settings
from kernelgym.errors import UserError, suggest
from kernelgym.pool.start import open_pool
from kernelgym.tasks import Task, TaskSource, load_tasks
from kernelgym.tasks.selection import find_task
from rewards.scores import check_score, score

Step = tuple[str, float, bool, bool, dict[str, Any]]


class AnyText(gymnasium.spaces.Text):
    """Every string belongs. Gymnasium's `Text` would need a 300 MB character set to say so."""

    def __init__(self) -> None:
        super().__init__(max_length=256, min_length=0)  # the lengths bound samples alone

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class _Settings(Settings, EnvConfig):
    tasks: None = None  # taken out before validation, and listed so that a misspelling finds it


class Episodes:
    """Dialogues in Gymnasium's terms, for the single and the vector environment alike."""

    def __init__(self, tasks: TaskSource | None, settings: dict[str, Any], slots: int) -> None:
        self._config = validate(_Settings, settings)
        check_score(self._config.reward, self._config.grader.baseline)
        self._tasks = load_tasks("builtin" if tasks is None else tasks)
        self._prompts = Prompts(self._config.prompt, self._config.grader.dtype, self._config.grader.backend)
        self.pool = open_pool(self._config.pool, self._config.grader, self._config.seed, slots)

    def start(self, wanted: Task | str | None, random: Any) -> tuple[Dialogue, dict[str, Any]]:
        dialogue = Dialogue(self._choose(wanted, random), self.pool, self._prompts, self._config.max_turns)
        # A text observation has no roles, which a row's own system message needs.
        messages = [dict(message) for message in dialogue.messages]
        return dialogue, {"task": dialogue.task.name, "turn": 0, "messages": messages}

    def step(self, dialogues: Sequence[Dialogue], actions: Sequence[str]) -> list[Step]:
        """If it is interrupted, no dialogue has moved on, and the pool drops the replies."""
        try:
            for future in [dialogue.send(action) for dialogue, action in zip(dialogues, actions, strict=True)]:
                future.result()
            return list(map(self._finish, dialogues))
        finally:
            for dialogue in dialogues:
                dialogue.withdraw()

    def _finish(self, dialogue: Dialogue) -> Step:
        verdict = dialogue.receive()
        reward = score(verdict, self._config.reward)
        info = {"task": dialogue.task.name, "turn": dialogue.turn, "verdict": verdict.to_dict()}
        if reward is None:  # not the policy's fault, so not a reward of 0
            return dialogue.observation, math.nan, False, True, info
        return dialogue.observation, reward, dialogue.over, False, info

    def _choose(self, wanted: Task | str | None, random: Any) -> Task:
        if wanted is None:
            return self._tasks[int(random.integers(len(self._tasks)))]
        return wanted if isinstance(wanted, Task) else find_task(self._tasks, str(wanted))


def check_options(options: dict[str, Any] | None, *known: str) -> dict[str, Any]:
    for name in options or {}:
        if name not in known:
            raise UserError(f"reset() has no option '{name}'. {suggest(name, known)}")
    return options or {}


def check_step(dialogue: Dialogue | None, action: object) -> Dialogue:
    if dialogue is None or dialogue.over:
        raise ResetNeeded("No episode is running. Call reset() first.")
    if not isinstance(action, str):
        raise UserError(f"An action is the model's reply as a str, but got {type(action).__name__}.")
    return dialogue


class KernelEnv(gymnasium.Env[str, str]):
    """An observation is the next user message, and an action is the reply. `docs/environment.md` has the settings."""

    def __init__(self, tasks: TaskSource | None = None, render_mode: None = None, **settings: Any) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._episodes = Episodes(tasks, settings, slots=1)
        self._dialogue: Dialogue | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._dialogue, info = self._episodes.start(check_options(options, "task").get("task"), self.np_random)
        return self._dialogue.observation, info

    def step(self, action: str) -> Step:
        return self._episodes.step([check_step(self._dialogue, action)], [action])[0]

    def pool_metrics(self) -> dict[str, float]:
        """`docs/pool.md` lists them. Counts are since the last call."""
        return self._episodes.pool.metrics()

    def close(self) -> None:
        self._episodes.pool.close()
