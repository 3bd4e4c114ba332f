"""verifiers finds an environment by a top-level module's name. With this on the path: vf-eval kernelgym-env"""

from kernelgym.adapters.verifiers import ChatHarness, KernelEnv, KernelTaskset

__all__ = ["ChatHarness", "KernelEnv", "KernelTaskset"]
