"""The vector environment: many episodes that share one pool.

Gymnasium's `AsyncVectorEnv` cannot be used, because its worker processes may not start child processes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from kernelgym.envs.dialogue import Dialogue
from kernelgym.envs.kernel_env import AnyText, EnvCore, Step, check_options, check_step
from kernelgym.errors import UserError
from kernelgym.tasks import TaskSource

Texts = tuple[str, ...]


class KernelVectorEnv(VectorEnv[Texts, Sequence[str], Any]):
    """The vector form of `KernelGym-v0`, which grades the replies of all its episodes in parallel.

    The default autoreset mode is `SAME_STEP`, since `NEXT_STEP` throws away one reply after each episode.
    """

    def __init__(
        self,
        num_envs: int = 1,
        tasks: TaskSource | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        render_mode: None = None,
        **settings: Any,
    ) -> None:
        modes = {key: mode for mode in AutoresetMode for key in (mode, mode.value)}
        if autoreset_mode not in modes:
            raise UserError(f"autoreset_mode must be 'SameStep', 'NextStep' or 'Disabled', but got {autoreset_mode!r}.")
        if num_envs < 1:
            raise UserError(f"num_envs must be at least 1, but got {num_envs}.")
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": modes[autoreset_mode]}
        self.single_observation_space, self.single_action_space = AnyText(), AnyText()
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._core = EnvCore(tasks, settings, num_envs)
        self._dialogues: list[Dialogue | None] = [None] * num_envs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Texts, dict[str, Any]]:
        """Start new episodes. `options` may hold `task` (one for all, or a list) and Gymnasium's `reset_mask`."""
        super().reset(seed=seed)
        options = check_options(options, "task", "reset_mask")
        wanted, mask = options.get("task"), options.get("reset_mask", [True] * self.num_envs)
        tasks = wanted if isinstance(wanted, list | tuple) else [wanted] * self.num_envs
        self._check_length("tasks", tasks)
        self._check_length("entries in reset_mask", mask)
        infos: dict[str, Any] = {}
        for index in range(self.num_envs):
            if mask[index] or self._dialogues[index] is None:
                self._dialogues[index], info = self._core.start(tasks[index], self.np_random)
                infos = self._add_info(infos, info, index)
        return self._observations(), infos

    def step(self, actions: Sequence[str]) -> tuple[Texts, Any, Any, Any, dict[str, Any]]:
        self._check_length("actions", [actions] if isinstance(actions, str) else actions)
        restarts = self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
        playing = {
            index: check_step(dialogue, actions[index])
            for index, dialogue in enumerate(self._dialogues)
            if not (restarts and dialogue and dialogue.over)
        }
        steps = dict(zip(playing, self._core.step(list(playing.values()), [actions[i] for i in playing]), strict=True))
        observations, rewards, terminated, truncated, step_infos = zip(
            *(steps.get(index) or self._restart(index) for index in range(self.num_envs)), strict=True
        )
        verdicts = [info.pop("verdict", None) for info in step_infos]
        infos: dict[str, Any] = {}
        for index, info in enumerate(step_infos):
            if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP and playing[index].over:
                self._dialogues[index], first = self._core.start(None, self.np_random)
                info = first | {"final_obs": observations[index], "final_info": info}
            infos = self._add_info(infos, info, index)
        # Verdicts stay whole: `_add_info` would split them into an array for each field, and turn null into 0.
        infos["verdict"] = np.array(verdicts, dtype=object)
        infos["_verdict"] = np.array([verdict is not None for verdict in verdicts])
        return self._observations(), np.array(rewards), np.array(terminated), np.array(truncated), infos

    def pool_metrics(self) -> dict[str, float]:
        """Return the pool's metrics, which `docs/pool.md` lists. Counts start again at each call."""
        return self._core.pool.metrics()

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "_core"):  # Gymnasium also closes an environment whose arguments were refused
            self._core.pool.close()

    def _restart(self, index: int) -> Step:
        dialogue, info = self._core.start(None, self.np_random)
        self._dialogues[index] = dialogue
        return dialogue.observation, 0.0, False, False, info

    def _observations(self) -> Texts:
        return tuple(dialogue.observation for dialogue in self._dialogues if dialogue)

    def _check_length(self, what: str, values: Sequence[Any]) -> None:
        if len(values) != self.num_envs:
            raise UserError(f"Expected {self.num_envs} {what}, but got {len(values)}.")
