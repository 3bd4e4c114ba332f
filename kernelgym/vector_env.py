"""A released import path. The vector environment lives in `kernelgym.envs`."""

from kernelgym.envs.vector_env import KernelVectorEnv

__all__ = ["KernelVectorEnv"]
