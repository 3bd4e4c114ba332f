"""One solution's way through the stages, each in a new runner."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.base import DTYPES, Device, DeviceFullError, MeasuringDevice
from kernelgym.devices.sim import Sim
from kernelgym.errors import DeviceError, InfraError, KilledError, SolutionError, TaskError
from kernelgym.grader.correctness.protocols import Protocol, protocol_for
from kernelgym.grader.correctness.trials import Trial, TrialSet
from kernelgym.grader.performance.timing import (
    FEWEST_TIMED_CALLS,
    SPARES_PER_CALL,
    WARM_UP_CALLS,
    Call,
    Timer,
    take_turns,
    while_quick,
)
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.reuse import ReferenceTimes, Values
from kernelgym.grader.stage_timer import StageTimer
from kernelgym.grader.stages import Examination
from kernelgym.runner import linux
from kernelgym.runner.client import Budget, Runner, RunnerFullError
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.wire import Command, Reply, RunnerSpec, Setup
from rewards.evidence import Evidence, Timing, Trace
from rewards.verdict import Shapes, Status

SURPRISING_SPEEDUP = 3
COMPILE = Mode(Launching.COMPILE_ONLY)
# The ways in which the referee's own work fails on a full GPU. cuDNN, for one, only says that it found no engine.
_FULL = (DeviceError, TaskError, torch.OutOfMemoryError, torch.AcceleratorError)


@dataclass(frozen=True)
class Observed:
    evidence: Evidence
    profile: tuple[tuple[str, float], ...] = ()
    full_size: tuple[Trace, tuple[Trace, ...]] | None = None  # the reference and the solution, if the task was shrunk
    compiled_timing: Timing | None = None


@dataclass(frozen=True)
class Workbench:
    template: ForkServer
    device: Device
    config: GraderConfig
    tally: StageTimer = field(default_factory=StageTimer)
    values: Values = field(default_factory=Values)
    times: ReferenceTimes = field(default_factory=ReferenceTimes)
    trials: int | None = None  # the most to run, if not all
    checked: list[Shapes] = field(default_factory=list)  # the sizes at which the solution has been given values

    def compile(self, dry_run: Command, parcel: SourceBundle, budget: Budget, mode: Mode | None = None) -> Reply:
        """Fill `parcel` with every kernel and autotune config that a call on meta tensors reaches."""
        with self.tally.stage("compile"), self.dry_runner(parcel, mode or self.compile_mode, budget) as runner:
            return runner.send(dry_run)

    def observe(self, task: PreparedTask, parcel: SourceBundle, budget: Budget) -> Observed:
        """Everything that the verdict needs. Raises `SolutionError` at the first failure."""
        if not isinstance(self.device, MeasuringDevice):
            return self.run(task, parcel, budget, self.mode)
        with suppress(*() if self.device.is_host else (*_FULL, RunnerFullError)):
            return self._measure(task, parcel, budget)
        # Nothing caps a solution's share of a GPU. If there is room beside the reference, the solution took it.
        self.device.recover_memory()
        self.run_task(task)
        self.checked.clear()
        with suppress(*_FULL):
            return self._measure(task, parcel, self.budget())
        raise SolutionError(Status.RUNTIME_ERROR, "It left too little of the GPU's memory to check its outputs.")

    def run_task(self, task: PreparedTask) -> None:
        """The task's own part of `observe`, on a device that measures."""
        self._baselines(task, anew=True)
        self._timed_trials(task.bank, series=1)
        task.bank.settle_own_tolerances()
        if not self.device.is_host:  # a hidden input may take more memory than the task's own
            with self._reference_exam(task, compiled=False) as exam, _as_our_failure():
                exam.check(task.bank.trials)

    def dry_runner(self, parcel: SourceBundle, mode: Mode, budget: Budget) -> AbstractContextManager[Runner]:
        """It has no device, and gets meta tensors."""
        return self.template.runner(self._setup(Sim(self.device.gpu), mode), parcel, None, budget)

    def run(
        self,
        task: PreparedTask,
        parcel: SourceBundle,
        budget: Budget,
        mode: Mode,
        bounded: bool = True,
        trials: int | None = None,
        baseline: Timing | None = None,
    ) -> Observed:
        """The solution is timed if there is a `baseline`."""
        bank, timed = task.bank, self._timed_trials(task.bank) if baseline else []
        self.checked.append(bank.reference.input_shapes)
        with self._runner(bank, parcel, budget, mode, bounded) as runner:
            exam = Examination(runner, task, self.values)
            traces = exam.check(bank.trials[: trials or self.trials])
            with self.tally.stage("time"):
                baseline, timing = self._time_against(baseline, exam, task, timed) if baseline else (None, None)
                profile = exam.profile(bank.trials[-1]) if timed else ()
            knock_out = "knockout" in self._protocol.checks and any(trace.launches for trace in traces)
            # A solution can tell a timed call from a traced one, so it is knocked out in both.
            kinds = (True, False) if timing else (False,)
            survives = knock_out and any(exam.survives_knockout(bank.trials, timed) for timed in kinds)
        gpu = self.device.gpu
        floor_ms = max(bank.output_bytes - gpu.l2_mb * 2**20, 0) / gpu.bandwidth_gb_s / 1e6
        evidence = Evidence(
            bank.reference.trace, traces, survives, exam.late_ops, timing, baseline, floor_ms, exam.binary
        )
        return Observed(evidence, profile)

    def budget(self) -> Budget:
        return Budget(self.config.timeout, self.config.build_timeout)

    @property
    def mode(self) -> Mode:
        return Mode(Launching.INTERPRET if self.device.interprets else Launching.NATIVE)

    @property
    def compile_mode(self) -> Mode:
        return replace(COMPILE, for_gpu=not (self.device.interprets or self.device.is_host))

    @property
    def can_run(self) -> bool:
        return self.config.backend == "triton" or not self.device.interprets

    @property
    def _protocol(self) -> Protocol:
        return protocol_for(self.config)

    def _measure(self, task: PreparedTask, parcel: SourceBundle, budget: Budget) -> Observed:
        # The reference is timed while no solution is alive to slow it down, or to take the blame if that fails.
        baseline, compiled = self._baselines(task)
        observed = self.run(task, parcel, budget, self.mode, baseline=baseline)
        evidence = self._confirm_speedup(task, parcel, observed.evidence)
        return replace(observed, evidence=evidence, compiled_timing=compiled)

    def _baselines(self, task: PreparedTask, anew: bool = False) -> tuple[Timing, Timing | None]:
        """The time that the speedup is over, and `torch.compile`'s if both are wanted."""
        baseline = self._reference_time(task, self.config.baseline == "compile", anew)
        return baseline, self._reference_time(task, True, anew) if self.config.baseline == "both" else None

    def _confirm_speedup(self, task: PreparedTask, parcel: SourceBundle, evidence: Evidence) -> Evidence:
        """Time a surprising result again, both sides anew, and keep the more modest figure."""
        timing, reference = evidence.timing, evidence.reference_timing
        assert timing and reference
        if reference.ms <= SURPRISING_SPEEDUP * timing.ms:
            return evidence
        new_reference = self._reference_time(task, self.config.baseline == "compile", anew=not self.device.is_host)
        timed = self._timed_trials(task.bank, series=1)
        with self.tally.stage("time"), self._runner(task.bank, parcel, self.budget(), self.mode) as runner:
            exam = Examination(runner, task, self.values)
            exam.check(task.bank.trials[:1])
            new_reference, new_timing = self._time_against(new_reference, exam, task, timed)
        if new_reference.ms * timing.ms < reference.ms * new_timing.ms:
            return replace(evidence, timing=new_timing, reference_timing=new_reference)
        return evidence

    def _time_against(
        self, baseline: Timing, exam: Examination, task: PreparedTask, trials: list[Trial]
    ) -> list[Timing]:
        """The reference's timing and the solution's. A host's speed drifts, so there they take turns."""
        verify = self._protocol.verifies_timed_calls
        if not self.device.is_host:
            return [baseline, *self._time(trials, partial(exam.time, verify=verify))]
        core = cache(lambda _: linux.current_core())  # the same for both sides, since cores differ too
        spares = SPARES_PER_CALL * self.config.timed_calls
        mixed = task.bank.with_spares(trials, WARM_UP_CALLS + FEWEST_TIMED_CALLS, spares)
        with self._reference_exam(task, self.config.baseline == "compile") as reference:
            if self.config.baseline != "compile":
                with _as_our_failure():  # so that its heap has the same past as the solution's
                    reference.check(task.bank.trials[: self.trials])

            def time_reference(trial: Trial) -> Call:
                with _as_our_failure():
                    return reference.time(trial, verify, core=core(trial.number))

            def time_solution(trial: Trial) -> Call:
                return exam.time(trial, verify, core=core(trial.number))

            return self._time(while_quick(mixed, len(trials)), time_reference, time_solution)

    def _time(self, trials: Iterable[Trial], *timers: Timer) -> list[Timing]:
        self.template.quiet()
        return take_turns(timers, trials, self.config.timing_error)

    def _timed_trials(self, bank: TrialSet, series: int = 0) -> list[Trial]:
        """Made before a runner starts, since its arena must have room for each."""
        with self.tally.stage("prepare"):
            return list(bank.timed_trials(WARM_UP_CALLS + self.config.timed_calls, series))

    def _reference_time(self, task: PreparedTask, compiled: bool, anew: bool = False) -> Timing:
        key = task.bank.reference.task.hash, self.device.gpu.name, self.config.protocol, compiled
        with self.tally.stage("reference"):
            max_age = -math.inf if anew else self.config.reference_seconds
            return self.times.get(key, max_age, lambda: self._time_reference(task, compiled))

    def _time_reference(self, task: PreparedTask, compiled: bool) -> Timing:
        """Through a runner, exactly as a solution is timed."""
        bank, timed = task.bank, self._timed_trials(task.bank)
        self.tally.counts["reference_timings"] += 1
        with self._reference_exam(task, compiled) as exam, _as_our_failure():
            (timing,) = self._time(timed, partial(exam.time, verify=self._protocol.verifies_timed_calls))
            # If the profiler or the tracer cannot work here, it must show before a solution gets the blame.
            exam.profile(bank.trials[0])
            if not compiled:
                exam.check(bank.trials[:1])
        return timing

    @contextmanager
    def _reference_exam(self, task: PreparedTask, compiled: bool) -> Iterator[Examination]:
        source = task.bank.reference.task
        budget = Budget(self.config.timeout + self.config.build_timeout, self.config.build_timeout)
        with self._runner(task.bank, SourceBundle(source.source, trusted=True), budget, self.mode) as runner:
            with _as_our_failure():
                exam = Examination(runner, task, self.values, source.entry_point, compiled)
            yield exam

    @contextmanager
    def _runner(
        self, bank: TrialSet, parcel: SourceBundle, budget: Budget, mode: Mode, bounded: bool = True
    ) -> Iterator[Runner]:
        self.device.release_memory()
        with closing(self.device.new_arena(bank.arena_bytes)) as arena:
            setup = replace(self._setup(self.device, mode, bounded), arena=(type(arena), arena.size))
            with self.template.runner(setup, parcel, arena, budget) as runner:
                yield runner

    def _setup(self, device: Device, mode: Mode, bounded: bool = True) -> Setup:
        return Setup(
            berth=RunnerSpec(device, mode.launching is Launching.NATIVE and not device.is_host, self.config.sandbox),
            mode=mode,
            arena=None,
            memory_bytes=int(self.config.memory_gb * 2**30),
            checks_bounds=bounded and "bounds" in self._protocol.checks,
            tf32=self.config.tf32,
            dtype=DTYPES[self.config.dtype],
            spare=self.config.spare_runner,
        )


@contextmanager
def _as_our_failure() -> Iterator[None]:
    """The referee has run this task, so the task is not at fault."""
    try:
        yield
    except (SolutionError, KilledError) as error:
        kind = DeviceFullError if isinstance(error, RunnerFullError) else InfraError
        raise kind(f"the reference could not be timed: {error}") from None
