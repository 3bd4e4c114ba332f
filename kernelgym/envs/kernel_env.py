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
    """The space of all strings. Gymnasium's `Text` would need a 300 MB character set to contain them all."""

    def __init__(self) -> None:
        super().__init__(max_length=256, min_length=0)  # these limit only what `sample` returns

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class _Settings(Settings, EnvConfig):
    """The keyword arguments of `gymnasium.make`."""

    tasks: None = None  # never set here; listed so that the error for a misspelt key can suggest it


class EnvCore:
    """What the single and the vector environment share: the tasks, the prompts, the pool and the scoring."""

    def __init__(self, tasks: TaskSource | None, settings: dict[str, Any], num_envs: int) -> None:
        self._config = validate(_Settings, settings)
        check_score(self._config.reward, self._config.grader.baseline)
        self._tasks = load_tasks("builtin" if tasks is None else tasks)
        self._prompts = Prompts.under(self._config.prompt, self._config.grader, self._config.pool)
        self.pool = open_pool(self._config.pool, self._config.grader, self._config.seed, num_envs)

    def start(self, wanted: Task | str | None, rng: Any) -> tuple[Dialogue, dict[str, Any]]:
        """Start an episode on the wanted task, or on a random one. Return its dialogue and the `info` of `reset`."""
        dialogue = Dialogue(self._choose(wanted, rng), self.pool, self._prompts, self._config.max_turns)
        # The observation is plain text, so `info` also gives the messages with their roles, such as `system`.
        messages = [dict(message) for message in dialogue.messages]
        return dialogue, {"task": dialogue.task.name, "turn": 0, "messages": messages}

    def step(self, dialogues: Sequence[Dialogue], actions: Sequence[str]) -> list[Step]:
        """Grade one reply for each dialogue, in parallel.

        If the call is interrupted, the replies are cancelled and every dialogue stays at its current turn.
        """
        try:
            for future in [dialogue.send(action) for dialogue, action in zip(dialogues, actions, strict=True)]:
                future.result()
            return list(map(self._finish, dialogues))
        finally:
            for dialogue in dialogues:
                dialogue.cancel()

    def _finish(self, dialogue: Dialogue) -> Step:
        verdict = dialogue.receive()
        reward = score(verdict, self._config.reward)
        info = {"task": dialogue.task.name, "turn": dialogue.turn, "verdict": verdict.to_dict()}
        if reward is None:  # the policy is not at fault, so a reward of 0 would be wrong
            return dialogue.observation, math.nan, False, True, info
        return dialogue.observation, reward, dialogue.over, False, info

    def _choose(self, wanted: Task | str | None, rng: Any) -> Task:
        if wanted is None:
            return self._tasks[int(rng.integers(len(self._tasks)))]
        return wanted if isinstance(wanted, Task) else find_task(self._tasks, str(wanted))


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


class KernelEnv(gymnasium.Env[str, str]):
    """The Gymnasium environment `KernelGym-v0`, in which a policy makes several attempts at one task.

    An observation is the next user message, and an action is the reply. `docs/environment.md` lists the settings.
    """

    def __init__(self, tasks: TaskSource | None = None, render_mode: None = None, **settings: Any) -> None:
        self.observation_space, self.action_space = AnyText(), AnyText()
        self._core = EnvCore(tasks, settings, num_envs=1)
        self._dialogue: Dialogue | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._dialogue, info = self._core.start(check_options(options, "task").get("task"), self.np_random)
        return self._dialogue.observation, info

    def step(self, action: str) -> Step:
        return self._core.step([check_step(self._dialogue, action)], [action])[0]

    def pool_metrics(self) -> dict[str, float]:
        """Return the pool's metrics, which `docs/pool.md` lists. Counts start again at each call."""
        return self._core.pool.metrics()

    def close(self) -> None:
        self._core.pool.close()
