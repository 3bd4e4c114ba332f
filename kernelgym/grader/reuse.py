"""What a referee keeps from one solution to the next."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from kernelgym.grader.cache import Recent
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import Trial
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import PreparedTask, Preparer
from kernelgym.runner.structures import Outputs, tensors_of
from kernelgym.tasks import Task
from rewards.evidence import Timing

MAX_PREPARED_TASKS, MAX_WEIGHT_BYTES = 256, 2**31
MAX_REFERENCE_TIMES = 4096


class TaskCache:
    """A task at its most recently used sizes, prepared, with their inputs and expected outputs."""

    def __init__(self, preparer: Preparer, value_bytes: float) -> None:
        self._preparer, self.values = preparer, ValueCache(value_bytes)
        self._tasks: OrderedDict[str, PreparedTask] = OrderedDict()

    def get(self, task: Task, original: MetaTask | None = None) -> PreparedTask:
        key = task.hash + (original.task.hash if original else "")
        prepared = self._tasks.pop(key, None) or self._preparer.prepare(task, original)
        while len(self._tasks) >= MAX_PREPARED_TASKS or self._weight_bytes() > MAX_WEIGHT_BYTES:
            for trial_set in self._tasks.popitem(last=False)[1].trial_sets:
                self.values.forget(trial_set.reference.task.hash)
        self._tasks[key] = prepared
        return prepared

    def held_bytes(self) -> int:
        return self._weight_bytes() + self.values.held_bytes

    def _weight_bytes(self) -> int:
        return sum(task.weight_bytes for task in self._tasks.values())


class ValueCache:
    """A cache of inputs and expected outputs, within a budget of bytes. Nothing may write to what this returns."""

    def __init__(self, budget: float = 0) -> None:
        self._budget, self.held_bytes = budget, 0
        self._tasks: OrderedDict[str, dict[Hashable, list[Any]]] = OrderedDict()

    def inputs(self, reference: Reference, trial: Trial) -> list[Any]:
        key = "inputs", trial.number, trial.variation
        if (inputs := self._find(reference, key)) is None:
            inputs = reference.inputs(trial.number, trial.variation)
            if self._make_room(reference, _bytes(inputs)):
                self._keep(reference, key, inputs)
        return inputs

    def outputs(self, reference: Reference, trial: Trial, inputs: list[Any]) -> Outputs:
        """Return the reference's outputs for a trial. The reference may overwrite `inputs`, unless they are cached."""
        key = "outputs", trial.number, trial.variation
        if (outputs := self._find(reference, key)) is None:
            last_use = self._find(reference, ("inputs", trial.number, trial.variation)) is None
            outputs = reference.outputs(inputs, trial.number, None, last_use)
            if self._make_room(reference, sum(output.nbytes for output in outputs)):
                # The reference may write its next answer into the same buffer.
                self._keep(reference, key, Outputs(map(torch.clone, outputs), outputs.keys))
        assert isinstance(outputs, Outputs)
        return outputs

    def forget(self, task_hash: str) -> None:
        self.held_bytes -= sum(map(_bytes, self._tasks.pop(task_hash, {}).values()))

    def _find(self, reference: Reference, key: Hashable) -> list[Any] | None:
        if kept := self._tasks.get(reference.task.hash):
            self._tasks.move_to_end(reference.task.hash)
        return kept.get(key) if kept else None

    def _make_room(self, reference: Reference, size: int) -> bool:
        """Evict other tasks' values, and return whether `size` bytes now fit.

        A task never evicts its own values: its trials repeat in order, so each would be gone before its next use.
        """
        while self.held_bytes + size > self._budget >= size:
            if (oldest := next(iter(self._tasks))) == reference.task.hash:
                break
            self.forget(oldest)
        return self.held_bytes + size <= self._budget

    def _keep(self, reference: Reference, key: Hashable, values: list[Any]) -> None:
        self._tasks.setdefault(reference.task.hash, {})[key] = values
        self.held_bytes += _bytes(values)


def _bytes(values: list[Any]) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors_of(values))


class ReferenceTimes:
    """A cache of the references' measured times."""

    def __init__(self) -> None:
        self._times = Recent[tuple[float, Timing]](MAX_REFERENCE_TIMES)

    def get(self, key: Hashable, max_age: float, measure: Callable[[], Timing]) -> Timing:
        """Return a cached time, or measure it again if it is old, since a device's clocks drift with temperature."""
        if (kept := self._times.get(key)) and time.monotonic() - kept[0] < max_age:
            return kept[1]
        timing = measure()
        self._times.put(key, (time.monotonic(), timing))
        return timing
