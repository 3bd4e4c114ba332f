"""What passes between the pool, its compilers and its workers."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

if TYPE_CHECKING:  # these bring torch, which the command line must not wait for
    from kernelgym.backends.base import Mode
    from kernelgym.devices.gpus import Gpu
    from kernelgym.runner.client import Budget
    from kernelgym.runner.wire import Command


@dataclass(frozen=True)
class Brief:
    """All that a compiler is told of a task: shapes and a target, and no value, seed or answer."""

    blank: Verdict  # the fields that every verdict on the task has; unless its status is scored, the verdict itself
    target: "tuple[Gpu, Mode, Command] | None" = None


@dataclass(frozen=True)
class Built:
    artefacts: bytes
    budget: "Budget"  # what compiling has left of the time limits
    containment_gaps: tuple[str, ...]


@dataclass(frozen=True)
class Order:
    task: Task
    code: str
    refusal: Verdict | None = None
    trials: int | None = None  # the most to run, if not all
    regrade: bool = False  # if it passes those, run all
    built: Built | None = None

    @property
    def key(self) -> tuple[str, str, int | None]:
        """With the config, the seed and the model of GPU, it decides the verdict."""
        content = f"\0{self.refusal.feedback}" if self.refusal else self.code
        return self.task.hash, hashlib.sha256(content.encode()).hexdigest(), None if self.refusal else self.trials


@dataclass(frozen=True)
class Outcome:
    result: Verdict | Built
    counts: Mapping[str, float] = field(default_factory=dict)
    held: frozenset[str] = frozenset()  # the tasks that the worker has prepared
    suspect: bool = False  # the worker or its device may be broken


def our_failure(task: Task, reason: object) -> Verdict:
    return Verdict(status=Status.INFRA_ERROR, feedback=f"The grader failed: {reason}", task_hash=task.hash)
