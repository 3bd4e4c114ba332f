"""A released import path. The environment lives in `kernelgym.envs`."""

from kernelgym.envs.kernel_env import KernelEnv

__all__ = ["KernelEnv"]
