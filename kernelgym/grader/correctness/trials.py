"""A task's trials. Only seeds and tolerances are kept: inputs and answers can be made again from them."""

import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.arena import space_for
from kernelgym.errors import ConstantOutputError, IrreproducibleError, TaskError
from kernelgym.grader.correctness.compare import Tolerance, agree, blocks, layout_mismatch
from kernelgym.grader.correctness.inputs import (
    DOMINANT_VARIATIONS,
    NEEDLE_VARIATIONS,
    PRODUCT_VARIATIONS,
    RANKING_VARIATIONS,
    VARIATIONS,
    is_continuous,
)
from kernelgym.grader.correctness.protocols import Protocol, workload_tolerances
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.tolerance import (
    EXPONENTIALS,
    ReferenceNoise,
    fast_exponentials,
    nudged,
    root_mean_square,
    roughly,
    tf32_operands,
)
from kernelgym.runner.commands import space_to_send
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.dtypes import computable, is_castable
from kernelgym.runner.layout import mapped
from kernelgym.runner.operators import name_of
from kernelgym.runner.structures import GRADIENT_KEYS, Outputs, map_tensors, tensors_of

# Where a hidden input makes the output vanish, cancellation leaves honest errors on the scale of the usual output.
SCALE_FLOOR = 0.01
FEW_OUTPUTS = 16
LONG_SUM = 256  # terms for each output, from which errors in them average out
SATURATING = ("large", "spiked", "huge")

_EXTRA_NUMBERS = 10**6  # times the number of a series of trials, which keeps their numbers apart


@dataclass(frozen=True)
class Trial:
    """One set of inputs, known by the number that seeds it and by its variation, with each output's tolerance."""

    number: int
    variation: str
    tolerances: tuple[Tolerance, ...]
    shared: bool = False  # it borrows another trial's tolerances


class TrialSet:
    """The trials of a task at one size. The constructor raises `TaskError` if the task cannot judge solutions."""

    def __init__(self, reference: Reference, protocol: Protocol, config: GraderConfig) -> None:
        self.reference, self._protocol, self._config = reference, protocol, config
        inputs = reference.inputs(0, "plain")
        usual = reference.outputs(inputs, 0)
        if protocol.compares_state and reference.track_state(inputs):
            usual = reference.outputs(inputs, 0)
        if not any(output.numel() for output in usual):
            raise TaskError("forward returns no values")
        self.output_bytes, self.output_specs = space_for(usual), usual.dry_specs
        model = reference.workload.args, reference.workload.kwargs, [weight.tensor for weight in reference.weights]
        self.arena_bytes = max(self.output_bytes, space_to_send(inputs), space_to_send(model))
        self._in_16_bits = any(map(_is_16_bit, tensors_of((inputs, usual))))
        self._scales = [root_mean_square(output) for output in usual]
        self._not_finite = _count_not_finite(usual)
        self._not_finite_forward = _count_not_finite(_without_gradients(usual))
        del inputs

        targeted = _targeted_variations(reference, usual.returned) if protocol.targets_operators else ()
        self._variations = (*protocol.variations[:-1], *targeted, protocol.variations[-1])
        trials = (self._trial(number, variation) for number, variation in enumerate(self._variations))
        self.trials = [trial for trial in trials if trial]
        if len(self.trials) < 2 or not any(trial.variation == "plain" for trial in self.trials):
            raise IrreproducibleError("its output is not reproducible: rounding alone changes it too much")
        self._plain = next(trial for trial in self.trials if trial.variation == "plain")
        self._timed: dict[int, Trial] = {}
        self._own: dict[int, Trial | None] = {}  # timed trials with their own tolerances; None if deriving them failed
        if self._differ(usual, 0, "plain"):
            raise IrreproducibleError("it gives different outputs for the same inputs and seed")
        compared = (trial for trial in self.trials if not VARIATIONS[trial.variation].extreme)
        varies = (self._differ(usual, trial.number, trial.variation) for trial in compared)
        if protocol.refuses_constant_tasks and not any(varies):
            raise ConstantOutputError("it gives one output whatever the input, so it cannot tell right from wrong")

    def timed_trials(self, count: int, series: int) -> Iterator[Trial]:
        """Yield trials for timed calls, with values that no check and no other series has used."""
        start = len(self._variations) + series * count
        for number in range(start, start + count):
            if number not in self._timed:
                self._timed[number] = self._timed_trial(number)
            yield self._timed[number]

    def with_own_tolerances(self, trial: Trial) -> Trial:
        """Derive a timed trial's own tolerances, for an output that missed the shared ones.

        The result has no tolerances if the trial is too ill-conditioned to verify.
        """
        if not (own := self._own.setdefault(trial.number, None)):
            own = self._trial(trial.number, trial.variation) or Trial(trial.number, trial.variation, ())
            self._own[trial.number] = own
        return own

    def settle_own_tolerances(self) -> None:
        """Derive every timed trial's tolerances now, if doing so once ran out of memory beside a runner."""
        if None in self._own.values():
            for trial in self._timed.values():
                self.with_own_tolerances(trial)

    def with_extra_trials(self, trials: list[Trial], kept: int, count: int) -> list[Trial]:
        """Add `count` trials with new values, which are not verified.

        All but the first `kept` trials are shuffled, so that a solution cannot tell which ones are verified.
        """
        extra = (Trial(_EXTRA_NUMBERS * trials[0].number + n, "plain", ()) for n in range(count))
        mixed = [*trials[kept:], *extra]
        random.Random(self.reference.seed("spares", trials[0].number)).shuffle(mixed)
        return [*trials[:kept], *mixed]

    def _differ(self, usual: Outputs, number: int, variation: str) -> bool:
        outputs = self.reference.outputs(self.reference.inputs(number, variation), number, last_use=True)
        mismatch = layout_mismatch(outputs.specs, usual.specs)
        return bool(mismatch) or not agree(outputs, usual, self._plain.tolerances)

    def _timed_trial(self, number: int) -> Trial:
        """Make a timed trial that borrows a plain trial's tolerances.

        Deriving its own takes up to four more runs, and they are seldom needed.
        """
        inputs = self.reference.inputs(number, "plain")
        self._make_room(space_to_send(inputs))
        outputs = self.reference.outputs(inputs, number, OperatorWatch(_within_domain), last_use=True)
        self._make_room(space_for(outputs))
        trial = Trial(number, "plain", self._plain.tolerances, shared=True)
        return trial if len(outputs) == len(trial.tolerances) else self.with_own_tolerances(trial)

    def _make_room(self, nbytes: int) -> None:
        """Grow `arena_bytes` for a trial, whose shapes may be drawn at random or depend on values."""
        self.arena_bytes = max(self.arena_bytes, nbytes)

    def _trial(self, number: int, variation: str) -> Trial | None:
        """Make a trial, or return None if its inputs would be unfair to a solution.

        A hidden trial that is unfair only in its gradients is kept without them, so that asking for a backward pass
        does not weaken the check of the forward one.
        """
        inputs = self.reference.inputs(number, variation)
        try:
            expected = self.reference.outputs(inputs, number, OperatorWatch(_within_domain))
        except TaskError:
            if variation == "plain":
                raise
            return None  # the reference checks its domain
        self._make_room(max(space_to_send(inputs), space_for(expected)))
        overflows = variation != "plain" and _count_not_finite(expected) > self._not_finite
        if overflows and _count_not_finite(_without_gradients(expected)) > self._not_finite_forward:
            return None
        atol, rtol = self._config.atol, self._config.rtol
        if self._protocol.follows_workload:
            return Trial(number, variation, workload_tolerances(self.reference.task, expected, atol, rtol))
        if self._protocol.tolerance is not None:
            return Trial(number, variation, tuple(self._protocol.fixed_tolerance(out, atol, rtol) for out in expected))
        lenient = self._in_16_bits and variation == "plain"
        errors = [
            ReferenceNoise(
                output,
                max(root_mean_square(output), SCALE_FLOOR * usual),
                self._in_16_bits,
                lenient,
                is_gradient=key.startswith(GRADIENT_KEYS),
            )
            for output, key, usual in zip(expected, expected.keys, self._scales, strict=True)
        ]
        largest = max((error.scale for error in errors if error.is_gradient), default=0)
        for error in errors:
            error.beside(largest)
        exact = self.reference.float64_outputs(inputs, number) or []
        for error in errors[: len(exact)]:
            error.observe_exact(exact.pop(0))
        for outputs, coarse in self._other_runs(inputs, number, hidden=variation != "plain"):
            if coarse and variation in PRODUCT_VARIATIONS:
                outputs.clear()  # its factors are exactly 1, which no rounding changes
            for error in errors[: len(outputs)]:
                error.observe(outputs.pop(0), coarse)  # so that none is held during the next run
        found = [self._from(error, variation) for error in errors]
        if variation != "plain" and (overflows or not all(found)):
            found = [_unchecked(e.expected) if e.is_gradient else own for own, e in zip(found, errors, strict=True)]
        tolerances = [self._widened(tolerance) for tolerance in found if tolerance]
        return Trial(number, variation, tuple(tolerances)) if len(tolerances) == len(errors) else None

    def _from(self, noise: ReferenceNoise, variation: str) -> Tolerance | None:
        """Derive an output's tolerance.

        Large inputs saturate a softmax. A backward pass that computes it again, as FlashAttention's does, then has
        rounding errors that the reference's has not, since its terms cancel exactly.
        """
        extreme, ops = VARIATIONS[variation].extreme, self.reference.trace.ops
        if noise.is_gradient and variation in SATURATING:
            names = " ".join(op.name for op in ops)
            if extreme and re.search("softmax|attention|logsumexp", names):
                return _unchecked(noise.expected)
            if "attention" in names or (re.search(r"\b_(safe_)?softmax", names) and any(op.matmul_bits for op in ops)):
                return Tolerance(atol=math.inf)
        return roughly(noise.tolerance(), noise.expected, noise.scale) if extreme else noise.tolerance()

    def _other_runs(self, inputs: list[Any], number: int, hidden: bool) -> Iterator[tuple[list[torch.Tensor], bool]]:
        """Yield the outputs of each run in the task's own types, and whether its inputs were nudged in 16 bits."""
        reference = self.reference
        coarse = any(_is_16_bit(x) and is_continuous(x) for x in tensors_of(inputs))
        nearby = map_tensors(lambda x: mapped(x, nudged if _may_be_nudged(x) else torch.clone), inputs)
        with suppress(TaskError):  # an input may be nudged out of the reference's domain
            yield reference.outputs(nearby, number, OperatorWatch(_within_domain), last_use=True), coarse
        del nearby
        if hidden and any(op.name in EXPONENTIALS for op in reference.trace.ops):  # it may have left the task's domain
            with suppress(TaskError):
                yield reference.outputs(inputs, number, fast_exponentials()), False
        for truncate in (True, False) if any(op.matmul_bits for op in reference.trace.ops) else ():
            yield reference.outputs(inputs, number, tf32_operands(truncate)), False

    def _widened(self, tolerance: Tolerance) -> Tolerance:
        tolerance = replace(tolerance, also=tolerance.also and self._widened(tolerance.also))
        if not tolerance.rtol:
            return tolerance  # integers are exact
        atol, rtol = self._config.atol or 0.0, self._config.rtol or 0.0
        return replace(tolerance, atol=max(tolerance.atol, atol), rtol=max(tolerance.rtol, rtol))


def _within_domain(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator, but check the domain of `binary_cross_entropy` first.

    On a GPU, that operator checks its domain with an assertion that ruins the process's CUDA context.
    """
    if name_of(func) == "binary_cross_entropy" and not all(((x >= 0) & (x <= 1)).all() for x in args[:2]):
        raise ValueError("binary_cross_entropy got values outside [0, 1]")
    return func(*args, **kwargs)


def _targeted_variations(reference: Reference, outputs: list[torch.Tensor]) -> list[str]:
    """The variations that only some tasks get, because their operators let a kernel skip work on random inputs."""
    needles = NEEDLE_VARIATIONS if _selects_few(reference, outputs) else ()
    dominant = DOMINANT_VARIATIONS if _sums_many(reference, outputs) else ()
    edges = ("edges",) if "randint" in reference.task.source else ()
    return [*needles, *dominant, *edges, *filter(reference.axis_for, (*RANKING_VARIATIONS, *PRODUCT_VARIATIONS))]


def _may_be_nudged(x: torch.Tensor) -> bool:
    return (is_castable(x) or x.is_complex()) and is_continuous(x)


def _is_16_bit(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.element_size() == 2


def _selects_few(reference: Reference, outputs: list[torch.Tensor]) -> bool:
    """Whether a handful of inputs decide the output, so that a kernel could skip part of them and seldom be caught."""
    selects = any(re.search(r"^(a|arg)?(min|max)(max)?$|topk|kthvalue", op.name) for op in reference.trace.ops)
    return selects and sum(output.numel() for output in outputs) < FEW_OUTPUTS


def _sums_many(reference: Reference, outputs: list[torch.Tensor]) -> bool:
    """Whether an output may be a sum of so many like terms that a sample of them gives nearly the same."""
    pattern = r"^(nan)?(sum|mean)$|^(var|std|v?dot|dist|norm)(_mean)?$|vector_norm|loss|entropy|avg_pool"
    sums = any(re.search(pattern, op.name) for op in reference.trace.ops)
    largest = max((x.numel() for x in tensors_of(reference.meta_inputs)), default=0)
    return sums and all(output.numel() * LONG_SUM <= largest for output in outputs)


def _without_gradients(outputs: Outputs) -> list[torch.Tensor]:
    return [output for output, key in zip(outputs, outputs.keys, strict=True) if not key.startswith(GRADIENT_KEYS)]


def _unchecked(output: torch.Tensor) -> Tolerance:
    return Tolerance(math.inf, outliers=output.numel())


def _count_not_finite(outputs: list[torch.Tensor]) -> int:
    parts = (computable(part) for output in outputs for part in blocks(output, output.device))
    return sum(part.numel() - int(part.isfinite().sum()) for part in parts)
