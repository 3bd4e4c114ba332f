"""The grader under other trainers: `trl`, `verl` and `verifiers`. Only the last imports its library."""

from kernelgym.adapters.dataset import task_dataset

__all__ = ["task_dataset"]
