"""One solution's way through the stages, each in a new runner."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace

from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.base import DTYPES, Device, MeasuringDevice
from kernelgym.devices.sim import Sim
from kernelgym.errors import InfraError, SolutionError
from kernelgym.grader.bank import Bank, Trial
from kernelgym.grader.prepare import PreparedTask
from kernelgym.grader.protocols import Protocol
from kernelgym.grader.stages import WARM_UP_CALLS, Examination
from kernelgym.runner.client import Budget, Runner, RunnerFailure, Template
from kernelgym.runner.scratch import Scratch
from kernelgym.runner.wire import Setup
from rewards.evidence import Evidence, Timing, Trace
from rewards.verdict import Shapes, Status

SURPRISING_SPEEDUP = 3
MAX_NESTING = 200


@dataclass(frozen=True)
class Observed:
    evidence: Evidence
    profile: tuple[tuple[str, float], ...] = ()
    full_size: tuple[Trace, tuple[Trace, ...]] | None = None  # the reference and the solution, if the task was shrunk
    compiled_timing: Timing | None = None


def check_syntax(code: str) -> None:
    """Parsing runs nothing, so it needs no runner."""
    try:
        with warnings.catch_warnings(action="ignore"):
            level: list[ast.AST] = [ast.parse(code)]
    except SyntaxError as error:
        raise RunnerFailure(Status.COMPILE_ERROR, f"SyntaxError: {error.msg}", error.lineno) from None
    except ValueError as error:
        raise SolutionError(Status.COMPILE_ERROR, str(error)) from None
    except (RecursionError, MemoryError):
        pass
    else:
        for _ in range(MAX_NESTING):
            if not (level := [child for node in level for child in ast.iter_child_nodes(node)]):
                return
    raise SolutionError(Status.COMPILE_ERROR, f"The code is nested more than {MAX_NESTING} levels deep.")


@dataclass(frozen=True)
class Workbench:
    template: Template
    device: Device
    config: GraderConfig
    protocol: Protocol
    checked: list[Shapes] = field(default_factory=list)  # the sizes at which the solution has been given values

    def observe(self, task: PreparedTask, code: str) -> Observed:
        """Everything that the verdict needs. Raises `SolutionError` at the first failure."""
        reference, budget = task.bank.reference, self.budget()
        with self.template.scratch(code) as scratch:
            with self.dry_runner(scratch, Mode(Launching.COMPILE_ONLY), budget) as runner:
                entry, inputs = reference.task.solution_class, reference.inputs(0, "plain")
                runner.call(
                    "dry_run", entry=entry, arguments=reference.arguments, inputs=inputs, constants=task.constants
                )
                del inputs
            if not isinstance(self.device, MeasuringDevice):
                return self.run(task, scratch, budget, self._mode)
            # The reference is timed while no solution is alive to slow it down.
            task.timing = task.timing or self._time_reference(task, self.config.baseline == "compile")
            if self.config.baseline == "both":
                task.compiled_timing = task.compiled_timing or self._time_reference(task, compiled=True)
            observed = self.run(task, scratch, budget, self._mode)
            return replace(observed, evidence=self._confirm_speedup(task, scratch, observed.evidence))

    def dry_runner(self, scratch: Scratch, mode: Mode, budget: Budget) -> AbstractContextManager[Runner]:
        """It has no device, and gets meta tensors."""
        return self.template.runner(replace(self._prepare(scratch, mode), device=Sim(self.device.gpu)), None, budget)

    def run(
        self,
        task: PreparedTask,
        scratch: Scratch,
        budget: Budget,
        mode: Mode,
        bounded: bool = True,
        trials: int | None = None,
    ) -> Observed:
        bank, timed = task.bank, self._timed_trials(task.bank) if task.timing else []
        self.checked.append(bank.reference.input_shapes)
        with self._runner(bank, scratch, budget, mode, bounded) as runner:
            exam = Examination(runner, task)
            traces = exam.check(bank.trials[:trials])
            timing = exam.time(timed, self.protocol.verifies_timed_calls) if timed else None
            profile = exam.profile(bank.trials[-1]) if timed else ()
            knock_out = "knockout" in self.protocol.checks and any(trace.launches for trace in traces)
            # A solution can tell a timed call from a traced one, so it is knocked out in both.
            kinds = (True, False) if timing else (False,)
            survives = knock_out and any(exam.survives_knockout(bank.trials, timed) for timed in kinds)
        gpu = self.device.gpu
        floor_ms = max(bank.output_bytes - gpu.l2_mb * 2**20, 0) / gpu.bandwidth_gb_s / 1e6
        evidence = Evidence(bank.reference.trace, traces, survives, exam.late_ops, timing, task.timing, floor_ms)
        return Observed(evidence, profile, compiled_timing=task.compiled_timing)

    def budget(self) -> Budget:
        return Budget(self.config.timeout, self.config.build_timeout)

    @property
    def _mode(self) -> Mode:
        return Mode(Launching.INTERPRET if self.device.interprets else Launching.NATIVE)

    def _confirm_speedup(self, task: PreparedTask, scratch: Scratch, evidence: Evidence) -> Evidence:
        """Time a surprising result again, both sides anew, and keep the more modest figure."""
        timing, reference = evidence.timing, evidence.reference_timing
        assert timing and reference
        if reference.ms <= SURPRISING_SPEEDUP * timing.ms:
            return evidence
        new_reference = self._time_reference(task, self.config.baseline == "compile")
        timed = self._timed_trials(task.bank, series=1)
        with self._runner(task.bank, scratch, self.budget(), self._mode) as runner:
            exam = Examination(runner, task)
            exam.check(task.bank.trials[:1])
            new_timing = exam.time(timed, self.protocol.verifies_timed_calls)
        if new_reference.ms * timing.ms < reference.ms * new_timing.ms:
            return replace(evidence, timing=new_timing, reference_timing=new_reference)
        return evidence

    def _timed_trials(self, bank: Bank, series: int = 0) -> list[Trial]:
        """Made before a runner starts, since working out their tolerances takes much of the device's memory."""
        return list(bank.timed_trials(WARM_UP_CALLS + self.config.timed_calls, series))

    def _time_reference(self, task: PreparedTask, compiled: bool) -> Timing:
        """Through a runner, exactly as a solution is timed."""
        bank, timed = task.bank, self._timed_trials(task.bank)
        budget = Budget(self.config.timeout + self.config.build_timeout, self.config.build_timeout)
        try:
            with self.template.scratch(bank.reference.task.source) as scratch:
                with self._runner(bank, scratch, budget, self._mode) as runner:
                    exam = Examination(runner, task, bank.reference.task.entry_point, compiled)
                    timing = exam.time(timed, self.protocol.verifies_timed_calls)
                    # If the profiler or the tracer cannot work here, it must show before a solution gets the blame.
                    exam.profile(bank.trials[0])
                    if not compiled:
                        exam.check(bank.trials[:1])
                scratch.share_helpers()
        except SolutionError as error:  # the referee has run this task, so the task is not at fault
            raise InfraError(f"the reference could not be timed: {error}") from None
        return timing

    @contextmanager
    def _runner(
        self, bank: Bank, scratch: Scratch, budget: Budget, mode: Mode, bounded: bool = True
    ) -> Iterator[Runner]:
        self.device.release_memory()
        with closing(self.device.new_arena(bank.arena_bytes)) as arena:
            setup = replace(self._prepare(scratch, mode, bounded), arena=(type(arena), arena.size))
            with self.template.runner(setup, arena, budget) as runner:
                yield runner

    def _prepare(self, scratch: Scratch, mode: Mode, bounded: bool = True) -> Setup:
        scratch.refresh()
        return Setup(
            scratch=scratch.path,
            device=self.device,
            mode=mode,
            arena=None,
            sandbox=self.config.sandbox,
            memory_bytes=int(self.config.memory_gb * 2**30),
            checks_bounds=bounded and "bounds" in self.protocol.checks,
            tf32=self.config.tf32,
            dtype=DTYPES[self.config.dtype],
        )
