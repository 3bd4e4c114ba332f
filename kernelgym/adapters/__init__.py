"""Adapters that let other trainers use the grader: `trl`, `verl` and `verifiers`.

Only the `verifiers` adapter imports the library that it adapts.
"""

from kernelgym.adapters.dataset import task_dataset

__all__ = ["task_dataset"]
