"""What the executors that measure time, `cuda` and `cpu`, have in common."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kernelgym.grader.blame import as_our_failure, failing_at
from kernelgym.grader.correctness.trials import Trial, TrialSet
from kernelgym.grader.executors.base import Executor
from kernelgym.grader.performance.profile import measured_profile
from kernelgym.grader.performance.timing import WARM_UP_CALLS, Timer, time_interleaved
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.grader.stages import Baseline, Build, Check, Profile, Times
from kernelgym.runner.client import Budget
from kernelgym.runner.scratch import SourceBundle
from rewards.evidence import Timing

SURPRISING_SPEEDUP = 3


class MeasuringExecutor(Executor):
    """An executor that times the reference and the solution in runners, in the same way."""

    retimes_reference = False  # whether `confirm` must time the reference again, since `time_both` does not

    @abstractmethod
    def time_both(self, session: RunnerSession, trials: list[Trial], reference: Timing) -> list[Timing]:
        """Return the reference's timing and the solution's, given the reference's latest."""

    def time_reference(self, task: PreparedTask, anew: bool = False) -> Baseline:
        (trial_set,), wanted = task.trial_sets, self.config.baseline
        self.timed_trials(trial_set)
        timing = self.reference_timing(trial_set, wanted == "compile", anew)
        compiled_ms = self.reference_timing(trial_set, True, anew).ms if wanted == "both" else None
        return Baseline(timing.ms, compiled_ms, timing, timing.forward_ms)

    def time(self, check: Check, baseline: Baseline) -> Times:
        assert baseline.timing
        trials = self.timed_trials(check.session.trial_set)
        with self.timer.stage("time"):
            reference, timing = self.time_both(check.session, trials, baseline.timing)
        return Times(replace(baseline, ms=reference.ms, timing=reference), timing.ms, timing)

    def profile(self, check: Check) -> Profile:
        with self.timer.stage("time"):
            events = check.session.profile(check.session.trial_set.trials[-1])
            forward_ms = check.session.time_forward()
        if events:
            return Profile(measured_profile(events, check.traces, check.binary), "measured", forward_ms)
        return replace(super().profile(check), forward_ms=forward_ms)

    def survives_knockout(self, check: Check, timed: bool = True) -> bool:
        """Try the knockout in both a timed and a traced call, since a solution can tell them apart."""
        return super().survives_knockout(check, timed) or super().survives_knockout(check, not timed)

    def is_surprising(self, speedup: float) -> bool:
        return speedup > SURPRISING_SPEEDUP

    def confirm(self, check: Check, build: Build, times: Times) -> Times:
        """Time a surprising speedup again, both sides anew, and keep the more modest figure."""
        if times.baseline.ms <= SURPRISING_SPEEDUP * times.ms:
            return times
        trial_set = check.session.trial_set
        reference = self.reference_timing(trial_set, self.config.baseline == "compile", self.retimes_reference)
        trials = self.timed_trials(trial_set, series=1)
        second = self.session(trial_set, build.bundle, self.runners.budget())
        with self.timer.stage("time"), failing_at(check.shapes), second as session:
            session.check(1)
            reference, timing = self.time_both(session, trials, reference)
        if reference.ms * times.ms < times.baseline.ms * timing.ms:
            return Times(replace(times.baseline, ms=reference.ms, timing=reference), timing.ms, timing)
        return times

    def run_task(self, task: PreparedTask) -> None:
        self.time_reference(task, anew=True)
        self.timed_trials(task.trial_sets[0], series=1)
        task.trial_sets[0].settle_own_tolerances()

    def time_interleaved(self, trials: Iterable[Trial], *timers: Timer) -> list[Timing]:
        self.runners.source.wait_for_spares()
        return time_interleaved(timers, trials, self.config.timing_error)

    def timed_trials(self, trial_set: TrialSet, series: int = 0) -> list[Trial]:
        """Return the trials for timed calls. Call this before a runner starts, whose arena needs room for each."""
        with self.timer.stage("prepare"):
            return list(trial_set.timed_trials(WARM_UP_CALLS + self.config.timed_calls, series))

    def reference_timing(self, trial_set: TrialSet, compiled: bool, anew: bool) -> Timing:
        def measure() -> Timing:
            trials = self.timed_trials(trial_set)
            self.timer.counts["reference_timings"] += 1
            with self.reference_session(trial_set, compiled) as session, as_our_failure():
                (timing,) = self.time_interleaved(
                    trials, partial(session.time, verify=self.protocol.verifies_timed_calls)
                )
                timing = replace(timing, forward_ms=session.time_forward())
                # If the profiler or the tracer cannot work here, that must show before a solution gets the blame.
                session.profile(trial_set.trials[0])
                if not compiled:
                    session.check(1)
            return timing

        with self.timer.stage("reference"):
            max_age = -math.inf if anew else self.config.reference_seconds
            return self.reference_times.get((trial_set.reference.task.hash, compiled), max_age, measure)

    @contextmanager
    def reference_session(self, trial_set: TrialSet, compiled: bool) -> Iterator[RunnerSession]:
        """Load the task's own model in a new runner."""
        task, config = trial_set.reference.task, self.config
        bundle = SourceBundle(task.source, trusted=True)
        budget = Budget(config.timeout + config.build_timeout, config.build_timeout)
        with self.runners.on_device(self.device, trial_set.arena_bytes, bundle, self.mode, budget, True) as runner:
            with as_our_failure():
                session = RunnerSession(
                    runner, trial_set, self.tasks.values, task.entry_point, compiled, self.warm_calls
                )
            yield session
