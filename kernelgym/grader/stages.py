"""What the referee asks of one runner: check, time, profile, knock out."""

import math
from typing import Any

from kernelgym.devices.arena import TensorSpec
from kernelgym.errors import SolutionError
from kernelgym.grader.correctness.compare import layout_mismatch, value_mismatch
from kernelgym.grader.correctness.inputs import VARIATIONS
from kernelgym.grader.correctness.trials import Trial
from kernelgym.grader.performance.timing import Call
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.reuse import Values
from kernelgym.runner.client import Runner
from kernelgym.runner.wire import Reply
from rewards.evidence import Binary, Trace
from rewards.verdict import Status

PROFILE_TRIES = 3
WARM_CALLS = 2
# A longer call gets none. A cold launch adds little to it, and a solution could hide work in the time allowed for them.
LONG_CALL_MS = 2


class Examination:
    """One module in one runner. A wrong output raises `SolutionError`."""

    def __init__(
        self, runner: Runner, task: PreparedTask, values: Values, entry: str = "", compiled: bool = False
    ) -> None:
        self._values, self._least_ms = values, math.inf
        self._changes_inputs = bool(task.bank.reference.trace.changed_inputs)
        self._runner, self._bank, self._constants, self._compiled = runner, task.bank, task.constants, compiled
        self._entry = entry or task.bank.reference.task.solution_class
        self.late_ops, self.binary = 0, Binary()
        self._guessed_weights = self._build(guess=True)

    def check(self, trials: list[Trial]) -> tuple[Trace, ...]:
        try:
            first = self._call("trace", trials[0]).trace
        except SolutionError as error:
            if error.status is not Status.INCORRECT or not self._guessed_weights:
                raise
            # A guess may have overwritten weights that `__init__` had derived, rightly, from the shared seed.
            self._build(guess=False)
            try:
                first = self._call("trace", trials[0]).trace
            except SolutionError:
                raise error from None
        return (first, *(self._call("trace", trial).trace for trial in trials[1:]))

    def time(self, trial: Trial, verify: bool, **options: int) -> Call:
        warm_calls, reply = self._warm_calls(), self._call("time", trial, verify, **options)
        # By the quickest call. One slow call of the reference would hide its overhead, which solutions are held to.
        self._least_ms = min(self._least_ms, reply.ms)
        return reply, self._runner.wall_ms - warm_calls * min(self._least_ms, LONG_CALL_MS)

    def profile(self, trial: Trial) -> tuple[tuple[str, float], ...]:
        """An empty profile happens now and then, and is nobody's fault."""
        profiles = (self._call("time", trial, verify=False, profile=True).profile for _ in range(PROFILE_TRIES))
        return next(filter(None, profiles), ())

    def survives_knockout(self, trials: list[Trial], timed: bool) -> bool:
        """This comes last: with its kernels skipped, a solution may well crash."""
        try:
            for trial in trials:
                self._call("time" if timed else "trace", trial, knock_out=True)
        except SolutionError:
            return False
        return True

    def _build(self, guess: bool) -> bool:
        reference = self._bank.reference
        return self._runner.call(
            "build",
            entry=self._entry,
            arguments=reference.arguments,
            constants=self._constants,
            weights=reference.weights,
            seed=reference.seed("weights"),
            guess=guess,
            compiled=self._compiled,
        ).guessed_weights

    def _call(self, method: str, trial: Trial, verify: bool = True, **options: Any) -> Reply:
        reference = self._bank.reference
        inputs = self._values.inputs(reference, trial)
        if method == "time":
            options["warm_calls"] = self._warm_calls()
        reply = self._runner.call(method, inputs=inputs, seed=reference.seed("forward", trial.number), **options)
        if not options.get("knock_out"):
            self.late_ops = max(self.late_ops, reply.late_ops)
            if method == "trace":
                self.binary = reply.binary
                self._changes_inputs |= bool(reply.trace.changed_inputs)
        mismatch = self._mismatch(reply, trial, inputs) if verify else None
        if mismatch and trial.shared:
            del inputs
            trial = self._bank.with_own_tolerances(trial)
            mismatch = self._mismatch(reply, trial, self._values.inputs(reference, trial))
        if mismatch:
            where = "In a timed call" if method == "time" else f"On {VARIATIONS[trial.variation].description}"
            raise SolutionError(Status.INCORRECT, f"{where}, {mismatch}.")
        return reply

    def _warm_calls(self) -> int:
        """A module that works in place has spoilt its last inputs, and may not survive another call on them."""
        short = not self._runner.device.is_host and self._least_ms < LONG_CALL_MS
        return WARM_CALLS if short and not self._changes_inputs else 0

    def _mismatch(self, reply: Reply, trial: Trial, inputs: list[Any]) -> str | None:
        if not trial.tolerances:
            return None
        expected = self._values.outputs(self._bank.reference, trial, inputs)
        assert self._runner.arena
        return layout_mismatch(reply.outputs, list(map(TensorSpec.of, expected))) or value_mismatch(
            self._runner.arena.views(reply.outputs, reply.orders), expected, trial.tolerances
        )
