"""The prepare stage: the work on a task that all its solutions share."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, Self
from weakref import WeakValueDictionary

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.protocols import protocol_for
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.meta_task import MetaTask
from kernelgym.tasks import Task
from rewards.evidence import Trace


@dataclass(eq=False)
class PreparedTask:
    """A task that is ready to judge solutions."""

    reference: Reference  # at the task's full size
    trial_sets: list[TrialSet]  # one for each size at which solutions are checked, the usual size first
    checked_size: Literal["full", "shrunk"] | None  # None if it can be checked at no size
    resized: bool  # it is not at the size that solutions were written for

    @property
    def reference_trace(self) -> Trace:
        return self.reference.trace

    @property
    def weight_bytes(self) -> int:
        copies = 2 if self.reference.workload.training else 1
        return copies * sum(weight.tensor.nbytes for size in self.trial_sets for weight in size.reference.weights)


@dataclass(frozen=True)
class Preparer:
    """Prepares tasks at their full size, or raises `TaskError` if a task cannot judge solutions."""

    device: Device
    config: GraderConfig
    seed: int
    _in_use: WeakValueDictionary[tuple[str, str], TrialSet] = field(default_factory=WeakValueDictionary, init=False)

    def prepare(self, task: Task, original: MetaTask | None = None) -> PreparedTask:
        """If `task` was resized, `original` is the task that solutions were written for."""
        trial_set = self.trial_set(task, original)
        return PreparedTask(trial_set.reference, [trial_set], "full", bool(original))

    def forward_only(self) -> Self:
        """A preparer like this one, but for one forward pass in eval mode."""
        return replace(self, config=self.config.model_copy(update={"backward": False, "training_mode": False}))

    def meta_task(self, task: Task) -> MetaTask | None:
        with suppress(TaskError):  # a run with values will tell whose fault it is
            return MetaTask(task, self.config, self.seed)
        return None

    def shared_trial_set(self, task: Task, original: MetaTask) -> TrialSet:
        """The trials at a shrunk size. Several of a task's workloads often shrink to the same one."""
        key = task.hash, original.task.hash
        self._in_use[key] = trial_set = self._in_use.get(key) or self.trial_set(task, original)
        return trial_set

    def trial_set(self, task: Task, original: MetaTask | None = None) -> TrialSet:
        config, protocol = self.config, protocol_for(self.config)
        before = original.reference if original else None
        reference = Reference.under(config, task, self.device, self.seed, protocol.randomises_weights, before)
        return TrialSet(reference, protocol, config)
