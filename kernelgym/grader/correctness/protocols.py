"""The protocols for checking. `kernelbench` and `drkernel` follow those harnesses, so that figures are comparable."""

from dataclasses import dataclass, replace

import torch

from kernelgym.config import CHECKS, GraderConfig
from kernelgym.grader.correctness.compare import Tolerance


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
}


def protocol_for(config: GraderConfig) -> Protocol:
    protocol = PROTOCOLS[config.protocol]
    skipped = CHECKS if "all" in config.skip_checks else config.skip_checks
    return replace(protocol, checks=protocol.checks.difference(skipped))
