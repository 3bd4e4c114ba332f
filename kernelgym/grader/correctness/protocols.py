"""The protocols for checking. All but `strict` follow another harness, so that figures are comparable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kernelgym.config import CHECKS, GraderConfig
from kernelgym.errors import TaskError, UserError
from kernelgym.grader.correctness.compare import Tolerance, blocks
from kernelgym.runner.dtypes import computable
from kernelgym.tasks import Task
from kernelgym.tasks.problems.records import Limits, validated
from kernelgym.tasks.workloads import workloads_of


@dataclass(frozen=True)
class Protocol:
    """A set of rules for checking a solution: which trials, which tolerance and which hacking checks."""

    variations: tuple[str, ...]  # one trial each; `inputs.VARIATIONS` defines them
    checks: frozenset[str]
    tolerance: float | None = None  # fixed, for float32; None derives it from the reference's own error
    half_tolerance: float = 1e-2
    verifies_timed_calls: bool = False
    randomises_weights: bool = False
    refuses_constant_tasks: bool = False
    targets_operators: bool = False  # add the variations that a task's operators call for
    compares_state: bool = False  # inputs that the reference updates for its caller count as outputs
    follows_workload: bool = False  # the tolerance is the one that the task's workload states

    def fixed_tolerance(self, output: torch.Tensor, atol: float | None = None, rtol: float | None = None) -> Tolerance:
        if not (output.is_floating_point() or output.is_complex()):
            return Tolerance()
        default = self.half_tolerance if output.element_size() < 4 else self.tolerance or 0.0
        return Tolerance(default if atol is None else atol, default if rtol is None else rtol)


PROTOCOLS = {
    "strict": Protocol(
        ("plain", "signed", "negated", "large", "small", "spiked", "huge", "plain"),
        frozenset(CHECKS),
        verifies_timed_calls=True,
        randomises_weights=True,
        refuses_constant_tasks=True,
        targets_operators=True,
        compares_state=True,
    ),
    "kernelbench": Protocol(("plain",) * 5, frozenset(), tolerance=1e-4),
    "drkernel": Protocol(("plain",) * 5, frozenset({"no_kernel"}), tolerance=1e-2),
    "sol": Protocol(("plain",) * 5, frozenset(CHECKS), verifies_timed_calls=True, follows_workload=True),
}


def workload_tolerances(
    task: Task, outputs: Sequence[torch.Tensor], atol: float | None = None, rtol: float | None = None
) -> tuple[Tolerance, ...]:
    """SOL-ExecBench's tolerance for each output. Raise `TaskError` where its harness would pass no solution."""
    stated = next((spec.tolerance for spec in workloads_of(task)), {})
    try:
        limits = validated(Limits, stated, "its workload's tolerance")
    except UserError as error:
        raise TaskError(str(error)) from None
    atol, rtol = limits.max_atol if atol is None else atol, limits.max_rtol if rtol is None else rtol
    cap = math.inf if limits.max_error_cap is None else limits.max_error_cap  # even then, no outlier may be NaN
    tolerances = []
    for place, output in enumerate(outputs):
        counted = sum(_count_compared(place, part, limits) for part in blocks(output, output.device))
        outliers = math.floor((1 - limits.required_matched_ratio) * counted + 1e-9)
        tolerances.append(Tolerance(atol, rtol, outliers, also=Tolerance(cap), refuses_zeros=True))
    return tuple(tolerances)


def _count_compared(place: int, part: torch.Tensor, limits: Limits) -> int:
    values = computable(part)
    finite = int(values.isfinite().sum())
    excused = int((values == -math.inf).sum()) if limits.allow_negative_inf and finite < values.numel() else 0
    if finite + excused < values.numel():
        raise TaskError(f"its output {place} has NaN or an infinity that the protocol sol does not allow")
    return finite


def protocol_for(config: GraderConfig) -> Protocol:
    protocol = PROTOCOLS[config.protocol]
    skipped = CHECKS if "all" in config.skip_checks else config.skip_checks
    return replace(protocol, checks=protocol.checks.difference(skipped))
