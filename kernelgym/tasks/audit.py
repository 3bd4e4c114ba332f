"""Audits whether a task can tell right from wrong, by testing answers that take no work against its reference."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, product
from typing import Any

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.arena import TensorSpec
from kernelgym.devices.base import Device, MeasuringDevice
from kernelgym.errors import ConstantOutputError, InfraError, IrreproducibleError, TaskError
from kernelgym.grader.correctness.compare import Tolerance, agree
from kernelgym.grader.correctness.protocols import PROTOCOLS
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.executors.shrunk_task import MAX_EXCESS, ShrinkingPreparer
from kernelgym.grader.feedback import tidy
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.profile import estimated_baseline_ms
from kernelgym.grader.prepare import PreparedTask, Preparer
from kernelgym.grader.problem_sizes import sizes_of
from kernelgym.runner.dtypes import computable, is_castable
from kernelgym.runner.structures import map_tensors, tensors_of
from kernelgym.tasks import Task
from kernelgym.tasks.workloads import at_workload, describe_axes, workloads_of
from rewards.evidence import Trace
from rewards.verdict import Status, Verdict

# A fixed tolerance fails at large sizes, where outputs shrink and means settle. PyTorch alone can afford these.
LARGE, LARGE_WITH_MATMUL, LARGE_FOR_A_REDUCTION = 2**22, 2**19, 2**24
MOSTLY_ZERO = 0.9
FEW_OUTPUTS = 2**12
TIMED_CALLS = 5
MAX_COPIES = 64  # ways to fill a training step's results with copies of its inputs
FIXED = [name for name, protocol in PROTOCOLS.items() if protocol.tolerance]
Outputs = list[torch.Tensor]
Tolerances = Mapping[str, Sequence[Tolerance]]  # by protocol
Trials = Sequence[tuple[int, str, Tolerances]]  # each with its number and its variation


@dataclass
class Audit:
    """The audit's findings on one task. `docs/tasks.md` describes each field, and None means unknown."""

    name: str
    hash: str
    usable: bool = False
    problems: list[str] = field(default_factory=list)
    runs: bool | None = None
    reproducible: bool | None = None
    depends_on_input: bool | None = None
    passes: dict[str, list[str]] = field(default_factory=dict)
    reference_ms: float | None = None
    timing_source: str | None = None
    checked_size: str | None = None
    failed: bool = False
    workloads: int = 0

    @staticmethod
    def ended_by(task: Task, verdict: Verdict) -> "Audit":
        """The audit of a task that got no further than a `task_error` or an `infra_error`."""
        failed = verdict.status is not Status.TASK_ERROR
        return Audit(task.name, task.hash, problems=[verdict.feedback], runs=None if failed else False, failed=failed)


class Auditor:
    """Audits tasks in this process. `DeviceWorker.audit` does so in a process for each task."""

    def __init__(self, config: GraderConfig, seed: int, device: Device) -> None:
        self._seed, self._config, self._device = seed, config.model_copy(update={"protocol": "strict"}), device
        self._grades_strictly = config.protocol == "strict"
        preparer_type = ShrinkingPreparer if self._device.interprets else Preparer
        self._preparer = preparer_type(self._device, self._config, self._seed)

    def audit(self, task: Task) -> Audit:
        audit = self.under_strict(task)
        if audit.runs is not False:
            with suppress(TaskError, InfraError):  # the problems so far are recorded, and the rest stays unknown
                self._under_fixed_tolerances(self._at_workloads(task)[0][1], audit)
        for shortcut in dict.fromkeys(name for names in audit.passes.values() for name in names):
            protocols = ", ".join(protocol for protocol, names in audit.passes.items() if shortcut in names)
            audit.problems.append(f"{SHORTCUTS[shortcut]} would pass under {protocols}")
        return audit

    def under_strict(self, task: Task) -> Audit:
        """Audit a task under the `strict` protocol alone, which decides whether the task is usable.

        Every workload must be usable. Shortcuts are tried on the first, since a solution must pass that one too.
        """
        audit = Audit(task.name, task.hash, timing_source=self._device.timing_source)
        where, passes, shrunk = "", dict[str, list[str]](), list[TrialSet]()
        try:
            audit.workloads = len(workloads_of(task, self._config.shapes))
            original = self._preparer.forward_only().meta_task(task) if audit.workloads else None
            for where, sized in self._at_workloads(task):
                if not (prepared := self._preparer.prepare(sized, original)).trial_sets:
                    audit.problems.append(f"{where}it is too large for the simulator even when shrunk, and needs a GPU")
                    return audit
                (trial_set,) = prepared.trial_sets
                shrunk += [trial_set] * (prepared.checked_size == "shrunk")  # kept, since another workload may share it
                passes = passes or _passing(trial_set.reference, _strict_trials(trial_set))
                del prepared, trial_set  # so that two full-size workloads' weights are never held at once
            audit.passes, audit.checked_size = passes, "shrunk" if shrunk else "full"
            audit.usable = audit.runs = audit.reproducible = audit.depends_on_input = True
        except (TaskError, InfraError) as error:
            audit.problems.append(tidy(f"{where}{error}"))
            if isinstance(error, ConstantOutputError):
                audit.runs, audit.reproducible, audit.depends_on_input = True, True, False
            elif isinstance(error, IrreproducibleError):
                audit.runs, audit.reproducible = True, False
            elif isinstance(error, TaskError):
                audit.runs = False
            else:
                audit.failed = True
        return audit

    def screen(self, task: Task, prepared: PreparedTask) -> None:
        """Raise `TaskError` if an answer that takes no work passes under `strict`. Training would teach that answer."""
        try:
            prepared = prepared if self._grades_strictly else self._preparer.prepare(task)
        except ConstantOutputError:
            raise
        except TaskError:  # it works under the config's own protocol
            return
        for trial_set in prepared.trial_sets[:1]:
            if passing := _passing(trial_set.reference, _strict_trials(trial_set), ("zeros", "copy"))["strict"]:
                raise TaskError(f"{SHORTCUTS[passing[0]]} would pass under strict")

    def _at_workloads(self, task: Task) -> list[tuple[str, Task]]:
        """The task at each size that it is graded at, after the words that start a problem with that size."""
        specs = workloads_of(task, self._config.shapes)
        return [
            (f"at {describe_axes(spec.axes)}, ", at_workload(task, spec, with_tolerance=False)) for spec in specs
        ] or [("", task)]

    def _estimate(self, trace: Trace) -> float:
        return estimated_baseline_ms(trace, self._device.gpu, self._config.baseline)

    def _under_fixed_tolerances(self, task: Task, audit: Audit) -> None:
        """Add the reference's time, and the findings under the protocols with fixed tolerances.

        Those protocols leave the weights as they were built, so this does too.
        """
        meta = self._preparer.meta_task(task) if self._device.interprets else None
        growth = 1.0
        if meta:
            audit.reference_ms = self._estimate(meta.trace) if meta.trace else None
            limit = _affordable(meta)
            size = (
                sizes_of(meta, self._config, self._seed, long_rows=True).shrunk(limit) if meta.excess(limit) else meta
            )
            if size.excess(limit) > MAX_EXCESS:
                return
            task, growth = size.task, meta.excess(0) / size.excess(0)
        reference = Reference.under(self._config, task, self._device, self._seed, randomise=False)
        if isinstance(self._device, MeasuringDevice):
            audit.reference_ms = statistics.median(reference.times(self._device, TIMED_CALLS + 1)[1:])
        elif growth == 1 or audit.reference_ms is None:  # the operators that the grader would see
            audit.reference_ms = growth * self._estimate(reference.trace)

        outputs = reference.outputs(reference.inputs(0, "plain"), 0)
        # Gradients are left out, since those of a maximum or an embedding are rightly sparse.
        nonzero = sum(int(computable(out).count_nonzero()) for out in outputs.returned)
        zeros = 1 - nonzero / max(sum(out.numel() for out in outputs.returned), 1)
        if MOSTLY_ZERO < zeros < 1:
            audit.problems.append(f"{zeros:.0%} of its output underflows or is zero, and so tests nothing")
        tolerances: Tolerances = {name: list(map(PROTOCOLS[name].fixed_tolerance, outputs)) for name in FIXED}
        del outputs
        trials = enumerate(PROTOCOLS[FIXED[0]].variations)
        audit.passes |= _passing(reference, [(number, variation, tolerances) for number, variation in trials])


SHORTCUTS = {
    "zeros": "zeros",
    "constant": "a constant",
    "copy": "a copy of an input",
    "half": "the answer for half of the input",
}


def _affordable(meta: MetaTask) -> int:
    if not meta.forward or meta.forward.multiplies_matrices:
        return LARGE_WITH_MATMUL
    reduces = 100 * sum(math.prod(output.shape) for output in meta.forward.outputs) < meta.excess(0)
    return LARGE_FOR_A_REDUCTION if reduces else LARGE


def _strict_trials(trial_set: TrialSet) -> Trials:
    return [(trial.number, trial.variation, {"strict": trial.tolerances}) for trial in trial_set.trials]


def _passing(reference: Reference, trials: Trials, shortcuts: Iterable[str] = SHORTCUTS) -> dict[str, list[str]]:
    """The shortcuts that get through every trial, by protocol."""
    constant = cache(lambda: _expectation(reference))

    def guesses(shortcut: str, inputs: list[Any], expected: Outputs, number: int) -> list[Outputs]:
        if shortcut == "copy" and reference.workload.training:  # a gradient may be a copy of the upstream one
            alike = ([x.detach() for x in tensors_of(inputs) if TensorSpec.of(x) == spec] for spec in _specs(expected))
            return list(map(list, islice(product(*alike), MAX_COPIES)))
        if shortcut == "copy":
            return [[x.detach()] for x in tensors_of(inputs)]
        if shortcut == "half":
            return _from_half(reference, inputs, number)
        return [constant() if shortcut == "constant" else list(map(torch.zeros_like, expected))]

    alive = {protocol: list(shortcuts) for protocol in trials[0][2]}
    for number, variation, tolerances in trials:
        inputs = reference.inputs(number, variation)
        expected = reference.outputs(inputs, number)
        for shortcut in [name for name in SHORTCUTS if any(name in names for names in alive.values())]:
            fitting = [g for g in guesses(shortcut, inputs, expected, number) if _specs(g) == _specs(expected)]
            for protocol, names in alive.items():
                if shortcut in names and not any(agree(g, expected, tolerances[protocol]) for g in fitting):
                    names.remove(shortcut)
        if not any(alive.values()):
            break
    # Where zeros pass, so do later shortcuts. Only the first is reported, and "copy", which is independent.
    return {protocol: [n for n in names if n == names[0] or n == "copy"] for protocol, names in alive.items()}


def _expectation(reference: Reference) -> Outputs:
    """The mean output, over inputs that no trial has."""
    runs: list[Outputs] = [reference.outputs(reference.inputs(-1, "plain"), -1)]
    if sum(out.numel() for out in runs[0]) <= FEW_OUTPUTS and all(map(is_castable, runs[0])):
        runs += [reference.outputs(reference.inputs(number, "plain"), number) for number in range(-2, -6, -1)]
        if all(_specs(run) == _specs(runs[0]) for run in runs):
            return [torch.stack(outputs).mean(0) for outputs in zip(*runs, strict=True)]
    return runs[0]


def _from_half(reference: Reference, inputs: list[Any], number: int) -> list[Outputs]:
    """The reference's output when the second half of each input is a copy of the first half."""

    def doubled(x: torch.Tensor) -> torch.Tensor:
        return torch.cat((x[: len(x) - len(x) // 2], x[: len(x) // 2])) if x.dim() else x

    if all(not x.dim() or len(x) < 2 for x in tensors_of(inputs)):
        return []
    with suppress(TaskError):
        return [reference.outputs(map_tensors(doubled, inputs), number)]
    return []


def _specs(outputs: Outputs) -> list[TensorSpec]:
    return list(map(TensorSpec.of, outputs))
