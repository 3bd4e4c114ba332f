"""Making the Gymnasium environments that episodes are played in, as `env.id` and `env.wrappers` say."""

import traceback
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import gymnasium

from kernelgym.config import EnvConfig, GraderConfig
from kernelgym.envs.kernel_env import BaseEnv
from kernelgym.envs.prompts import Prompts
from kernelgym.errors import InfraError, UserError
from kernelgym.pool.base import BasePool
from kernelgym.pool.pool import Pool
from rewards import plugins
from rewards.scores import ScoreConfig
from trainers.config import Config
from trainers.types import Tools

Env = gymnasium.Env[Any, Any]


class Envs:
    """Makes environments, and keeps them between episodes, since a wrapper may hold running statistics."""

    def __init__(self, config: Config | None = None) -> None:
        self._env = config.env if config else EnvConfig()
        self._reward, self._grader = (config.reward, config.grader) if config else (ScoreConfig(), GraderConfig())
        self._wrappers = [dict(one) if isinstance(one, dict) else {"path": one} for one in self._env.wrappers]
        self._idle: dict[object, list[Env]] = {}

    @contextmanager
    def lend(self, count: int, pool: BasePool, prompts: Prompts, turns: int, evaluation: bool) -> Iterator[list[Env]]:
        """Lend environments that share `pool`. After an error they are closed, which cancels what they wait for."""
        idle = self._idle.setdefault((id(pool), prompts, turns, evaluation), [])
        envs, idle[:] = idle[:count], idle[count:]
        try:
            envs += (self._make(pool, prompts, turns, evaluation) for _ in range(count - len(envs)))
            yield envs
        except BaseException:
            for env in envs:
                env.unwrapped.close()
            raise
        idle[:0] = envs

    def close(self) -> None:
        with self.blaming_plugins():
            for env in (env for idle in self._idle.values() for env in idle):
                env.close()
        self._idle.clear()

    @contextmanager
    def blaming_plugins(self) -> Iterator[None]:
        """Turn an error in a user's wrapper or environment into one that gives its file and line."""
        try:
            yield
        except (UserError, InfraError, plugins.PluginError, CancelledError):
            raise
        except Exception as error:
            paths = [*(wrapper["path"] for wrapper in self._wrappers), *[self._env.id] * (":" in self._env.id)]
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
            if not paths or any(module.startswith("kernelgym.envs.") for module in modules):  # it is ours
                raise
            place = plugins.place_of(error, *paths)
            raise plugins.PluginError(f"The environment or one of env.wrappers raised {error!r}{place}.") from None

    def _make(self, pool: BasePool, prompts: Prompts, turns: int, evaluation: bool) -> Env:
        settings = self._env.model_dump(exclude={"id", "wrappers"})
        settings.update(max_turns=turns, prompt=prompts, pool=pool, evaluation=evaluation, unscored_reward=0.0)
        settings.update(grader=self._grader, reward=self._reward)
        with self.blaming_plugins():
            try:
                with plugins.working_folder_on_path():
                    env = gymnasium.make(self._env.id, **settings)
            except (gymnasium.error.Error, ModuleNotFoundError) as error:
                raise UserError(f"Cannot make env.id '{self._env.id}': {error}") from None
            if not isinstance(env.unwrapped, BaseEnv):
                raise UserError(f"env.id '{self._env.id}' must be a subclass of KernelEnv or of AgentEnv.")
            for wrapper in self._wrappers:
                arguments = {key: value for key, value in wrapper.items() if key != "path"}
                env = plugins.load(wrapper["path"], "env.wrappers")(env, **arguments)
                if not isinstance(env, gymnasium.Env):
                    raise plugins.PluginError(f"env.wrappers '{wrapper['path']}' gave {env!r}, and no environment.")
        return env


def core_of(env: Env) -> BaseEnv[Any]:
    core = env.unwrapped
    assert isinstance(core, BaseEnv)
    return core


def probe_env(config: Config, prompts: Prompts) -> tuple[Tools, Prompts]:
    """Make one environment, so that a bad id or wrapper shows at the start. Return its tools and its prompts."""
    envs = Envs(config)
    with Pool([]) as pool, envs.lend(1, pool, prompts, config.eval.turns or config.env.max_turns, False) as (env,):
        core = core_of(env)
    envs.close()
    return core.tools, core.prompts
