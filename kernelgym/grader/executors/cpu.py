"""Grading C++ on one CPU core, whose speed drifts with every other job on the machine."""

from functools import cache

from kernelgym.grader.blame import as_our_failure
from kernelgym.grader.correctness.trials import Trial
from kernelgym.grader.executors.measuring import MeasuringExecutor
from kernelgym.grader.performance.timing import EXTRA_PER_CALL, FEWEST_TIMED_CALLS, WARM_UP_CALLS, Call, while_quick
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.runner import linux
from rewards.evidence import Timing


class CpuExecutor(MeasuringExecutor):
    """The executor for a CPU core. Calls of the reference and the solution alternate, so both see the same drift."""

    def time_both(self, session: RunnerSession, trials: list[Trial], reference: Timing) -> list[Timing]:
        verify, compiled = self.protocol.verifies_timed_calls, self.config.baseline == "compile"
        core = cache(lambda _: linux.current_core())  # the same for both sides of a trial, since cores differ too
        extra = EXTRA_PER_CALL * self.config.timed_calls
        mixed = session.trial_set.with_extra_trials(trials, WARM_UP_CALLS + FEWEST_TIMED_CALLS, extra)
        with self.reference_session(session.trial_set, compiled) as other:
            if not compiled:
                with as_our_failure():  # so that the reference's heap has the same history as the solution's
                    other.check(len(session.checked))

            def time_reference(trial: Trial) -> Call:
                with as_our_failure():
                    return other.time(trial, verify, core(trial.number))

            def time_solution(trial: Trial) -> Call:
                return session.time(trial, verify, core(trial.number))

            return self.time_interleaved(while_quick(mixed, len(trials)), time_reference, time_solution)
