"""The public import path of the environments, which live in `kernelgym.envs`."""

from kernelgym.envs.agent_env import AgentEnv
from kernelgym.envs.kernel_env import KernelEnv

__all__ = ["AgentEnv", "KernelEnv"]
