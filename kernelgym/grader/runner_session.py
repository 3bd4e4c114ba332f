"""The referee's side of one model in one runner: send a trial's inputs, and compare what comes back."""

import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.correctness.compare import layout_mismatch, value_mismatch
from kernelgym.grader.correctness.error_pattern import error_pattern
from kernelgym.grader.correctness.inputs import FAR_REACHING, VARIATIONS
from kernelgym.grader.correctness.trials import Trial, TrialSet
from kernelgym.grader.correctness.upstream import is_updated
from kernelgym.grader.performance.timing import Call
from kernelgym.grader.reuse import ValueCache
from kernelgym.runner.client import Runner
from kernelgym.runner.commands import LoadModel, TimedCall, TracedCall
from kernelgym.runner.wire import Reply
from kernelgym.text import with_hint
from rewards.evidence import Binary, Trace
from rewards.verdict import Status

PROFILE_TRIES = 3
# A longer call gets no warm calls. A cold launch adds little to it, and a solution could hide work in their time.
LONG_CALL_MS = 2
FORWARD_CALLS = 5
Choice = int | Callable[[list[Trial]], list[Trial]] | None  # how many trials, from the first, or a function that picks


class RunnerSession:
    """A model that is loaded in a runner, and the calls that the referee makes on it.

    The model is the solution's class, or the task's own if the reference is being timed.
    A wrong output raises `SolutionError`.
    """

    def __init__(
        self, runner: Runner, trial_set: TrialSet, values: ValueCache, entry: str, compiled: bool, warm_calls: int
    ) -> None:
        self.trial_set, self.entry = trial_set, entry
        self.late_ops, self.binary = 0, Binary()
        self.checked: list[Trial] = []
        self._pattern: str | None = None  # of the errors that the last comparison found
        self._runner, self._values, self._reference = runner, values, trial_set.reference
        self._least_ms, self._wanted_warm_calls = math.inf, warm_calls
        self._changes_inputs = bool(self._reference.trace.changed_inputs)
        self._load = LoadModel(
            entry, self._reference.workload, self._reference.weights, self._reference.seed("weights"), True, compiled
        )
        self._guessed_weights = runner.call(self._load).guessed_weights

    def check(self, choice: Choice = None) -> tuple[Trace, ...]:
        """Compare the outputs on some of the trials, or on all, and return each call's trace."""
        trials = self.trial_set.trials
        first, *rest = self.checked = choice(trials) if callable(choice) else trials[:choice]
        try:
            trace = self._trace(first)
        except SolutionError as error:
            if error.status is not Status.INCORRECT or not self._guessed_weights:
                raise
            # A guess may have overwritten weights that `__init__` had derived, rightly, from the shared seed.
            self._runner.call(replace(self._load, guess=False))
            try:
                trace = self._trace(first)
            except SolutionError:
                raise error from None
        return (trace, *map(self._trace_later, rest))

    def check_reach(self, count: int) -> None:
        """Compare the outputs on up to `count` of the trials that expose a kernel which skips part of a long axis."""
        for trial in [trial for trial in self.trial_set.trials if trial.variation in FAR_REACHING][:count]:
            self._trace_later(trial)

    def time(self, trial: Trial, verify: bool, core: int | None = None) -> Call:
        """Make one timed call."""
        warm_calls = self._warm_calls()
        reply = self._call(TimedCall, trial, verify, core=core, warm_calls=warm_calls)
        # Warm calls are allowed the quickest call's time. Otherwise one slow call would hide the reference's overhead,
        # which solutions are held to.
        self._least_ms = min(self._least_ms, reply.ms)
        return reply, self._runner.wall_ms - warm_calls * min(self._least_ms, LONG_CALL_MS)

    def time_forward(self) -> float | None:
        """Time a training step's forward pass alone. No reward depends on this, so the calls are not verified."""
        if not ((training := self._reference.workload.training) and training.backward):
            return None
        trial, options = self.trial_set.trials[0], {"forward_only": True, "warm_calls": self._warm_calls()}
        return statistics.median(self._call(TimedCall, trial, False, **options).ms for _ in range(FORWARD_CALLS))

    def profile(self, trial: Trial) -> tuple[tuple[str, float], ...]:
        """Return each kernel's name and time. The profiler sometimes sees nothing, which is nobody's fault."""
        for _ in range(PROFILE_TRIES):
            if events := self._call(TimedCall, trial, False, profile=True, warm_calls=self._warm_calls()).profile:
                return events
        return ()

    def survives_knockout(self, timed: bool) -> bool:
        """Whether the outputs are still right on every trial when the solution's kernels are skipped."""
        kind, options = (TimedCall, {"warm_calls": self._warm_calls()}) if timed else (TracedCall, {})
        try:
            for trial in self.trial_set.trials:
                self._call(kind, trial, True, knock_out=True, **options)
        except SolutionError:
            return False
        return True

    def _trace_later(self, trial: Trial) -> Trace:
        """Trace a call after the first. Its variation is blamed for a wrong output only if a plain draw passes."""
        try:
            return self._trace(trial)
        except SolutionError as error:
            if error.status is Status.INCORRECT and trial.variation != "plain" and (mismatch := self._on_new_draw()):
                message = f"The first call was right. On a new draw of the task's inputs, {mismatch}"
                raise SolutionError(Status.INCORRECT, message) from None
            raise

    def _on_new_draw(self) -> str | None:
        """How the outputs are wrong on the last trial, if that has plain inputs and the solution gets through it."""
        if (trial := self.trial_set.trials[-1]).variation == "plain":
            with suppress(SolutionError):
                reply = self._call(TracedCall, trial, verify=False)
                mismatch = self.compare(reply, trial, self._values.inputs(self._reference, trial))
                return mismatch and f"{mismatch}.{feedback.on_races(reply.trace)}"
        return None

    def _trace(self, trial: Trial) -> Trace:
        reply = self._call(TracedCall, trial, verify=True)
        self.binary = reply.binary
        self._changes_inputs |= bool(reply.trace.changed_inputs)
        return reply.trace

    def _call(self, kind: type[TracedCall | TimedCall], trial: Trial, verify: bool, **options: Any) -> Reply:
        inputs = self._values.inputs(self._reference, trial)
        reply = self._runner.call(kind(inputs, self._reference.seed("forward", trial.number), **options))
        if not options.get("knock_out"):
            self.late_ops = max(self.late_ops, reply.late_ops)
        explain = not options.get("knock_out")  # nobody reads why the outputs are wrong without their kernels
        mismatch = self.compare(reply, trial, inputs, explain) if verify else None
        if mismatch and trial.shared:
            del inputs
            trial = self.trial_set.with_own_tolerances(trial)
            mismatch = self.compare(reply, trial, self._values.inputs(self._reference, trial), explain)
        if mismatch:
            where = "In a timed call" if kind is TimedCall else f"On {VARIATIONS[trial.variation].description}"
            if is_updated(self._reference.workload.training, trial.variation):
                where += ", after the parameters were halved in place (training changes them between calls)"
            message = f"{where}, {mismatch}.{feedback.on_races(reply.trace)}"
            raise SolutionError(Status.INCORRECT, with_hint(message, self._pattern))
        return reply

    def compare(self, reply: Reply, trial: Trial, inputs: list[Any], explain: bool = False) -> str | None:
        """How the outputs in the runner's arena differ from the reference's, or None if they are right."""
        self._pattern = None
        if not trial.tolerances:
            return None
        expected = self._values.outputs(self._reference, trial, inputs)
        if mismatch := layout_mismatch(reply.outputs, expected.specs):
            return mismatch
        assert self._runner.arena
        actual = self._runner.arena.views(reply.outputs, reply.orders)
        if (mismatch := value_mismatch(actual, expected, trial.tolerances)) and explain:
            self._pattern = error_pattern(actual, expected, trial.tolerances)
        return mismatch

    def _warm_calls(self) -> int:
        """How many untimed calls to make before the next timed one.

        A model that works in place gets none: it has overwritten its last inputs, and may fail if called on them again.
        """
        return self._wanted_warm_calls if self._least_ms < LONG_CALL_MS and not self._changes_inputs else 0
