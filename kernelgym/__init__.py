"""An RL environment that grades model-written GPU kernels."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelgym import imports  # noqa: F401 - first, since it explains a `rewards` that is not ours
from kernelgym.errors import UserError
from kernelgym.tasks import Task, load_tasks
from rewards.verdict import Verdict

if TYPE_CHECKING:
    from kernelgym.deploy.swapping import apply
    from kernelgym.grader.grader import Grader

__all__ = ["Grader", "Task", "UserError", "Verdict", "apply", "load_tasks"]

with suppress(ImportError):  # the grader works without Gymnasium
    from gymnasium import register

    register(
        "KernelGym-v0",
        entry_point="kernelgym.envs.kernel_env:KernelEnv",
        vector_entry_point="kernelgym.envs.vector_env:KernelVectorEnv",
        nondeterministic=True,  # measured times vary
        disable_env_checker=True,  # after one refused reset(), that wrapper fails at every step
    )
    register("KernelAgent-v0", "kernelgym.envs.agent_env:AgentEnv", nondeterministic=True, disable_env_checker=True)


def __getattr__(name: str) -> Any:
    # These bring torch, which the command line must not wait for before it has checked its arguments.
    if name == "Grader":
        return import_module("kernelgym.grader.grader").Grader
    if name == "apply":
        return import_module("kernelgym.deploy.swapping").apply
    raise AttributeError(f"module 'kernelgym' has no attribute {name!r}")
