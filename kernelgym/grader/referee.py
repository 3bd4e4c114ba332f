"""The second tier: it owns a device, runs the task, and judges solutions one at a time."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device, DeviceFullError, MeasuringDevice
from kernelgym.devices.select import open_device
from kernelgym.envs.prompts import EXAMPLE_TASK, example_solution
from kernelgym.errors import InfraError, SolutionError, TaskError
from kernelgym.grader import feedback
from kernelgym.grader.advice import notes_on
from kernelgym.grader.compiler import artefacts_of
from kernelgym.grader.conclude import conclude
from kernelgym.grader.executors.gpu_memory import refuse_if_too_large
from kernelgym.grader.executors.shrunk_check import PATIENCE, observe_shrunk
from kernelgym.grader.messages import CompileSpec, GradeRequest, ProbeFailure, WorkerResult
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.prepare import PreparedTask, Preparer, ShrunkTask
from kernelgym.grader.reuse import ReferenceTimes, Values
from kernelgym.grader.sizes import Sizes
from kernelgym.grader.stage_timer import StageTimer
from kernelgym.grader.submission import COMPILE, Observed, Workbench
from kernelgym.grader.workshop import Workshop, again_if_killed
from kernelgym.runner.client import START_SECONDS, Budget
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import SourceBundle
from kernelgym.tasks import Task
from rewards.verdict import OtherShape, Status, Verdict

Result = TypeVar("Result")
MAX_PREPARED_TASKS = 256
MAX_PREPARED_BYTES = 2**31
_BUILT = (".cubin", "outcome.json")  # one for each kernel, or each extension
_DEVICE_ERROR = re.compile(r"CUDA|CUBLAS|CUDNN|AcceleratorError|The process (crashed|exited)")


class Referee(Workshop):
    def __init__(
        self,
        config: GraderConfig,
        seed: int,
        index: int = 0,
        device: Device | None = None,
        fork_server: ForkServer | None = None,
    ) -> None:
        self._seed, self.device = seed, device or open_device(config, index)
        super().__init__(config, fork_server)
        self._known_good = SourceBundle(example_solution(config.backend))  # built once
        self._has_worked = False
        self._forget()

    def ping(self) -> str:
        """The model of its GPU. It raises if an earlier job has ruined the CUDA context."""
        if self._has_worked:  # before that it has no context, and a sampler may be measuring the free memory
            self.device.synchronize()
        return self.device.gpu.name

    def prepare(self, task: Task) -> CompileSpec:
        """Prepare a task, and describe it for a compiler."""
        brief = self._guarded(task, lambda: self._brief(task))
        return brief if isinstance(brief, CompileSpec) else CompileSpec(brief)

    def run_task(self, task: Task) -> Verdict | None:
        """All that `work` may do with a task, with no solution. A worker that dies in this was killed by none."""

        def run(resized: Task, original: MetaTask | None) -> None:
            prepared = self._prepare(resized, original)
            if isinstance(prepared, ShrunkTask):
                prepared.prepare_all()
            elif isinstance(self.device, MeasuringDevice):
                self._bench(StageTimer()).run_task(prepared)

        def run_all() -> None:
            run(task, None)
            for original, size in self._other_sizes(task):
                with suppress(TaskError, InfraError):  # most solutions never get this far, so only a death counts
                    run(size.task, original)

        return self._guarded(task, run_all)

    def judge(self, order: GradeRequest) -> WorkerResult:
        with self._lock:
            with (tally := StageTimer()).stage("check"):
                verdict = self._guarded(order.task, lambda: self._grade(order, tally))
            verdict = self._unless_our_tools_fail(order.task, verdict, self.probe)
            held = frozenset(self._tasks)
        return WorkerResult(verdict, tally.counts, held, self._casts_doubt(verdict))

    def probe(self) -> ProbeFailure | None:
        """What goes wrong with a kernel that is known to be right, if anything."""
        task = Task.from_file(EXAMPLE_TASK)

        def check() -> None:
            bench, prepared = self._bench(StageTimer()), self._preparer.with_values(task, {})
            budget = Budget(START_SECONDS, START_SECONDS)
            if bench.can_run:
                bench.run(prepared, self._known_good, budget, bench.mode, trials=1)
            else:
                bench.compile(prepared.bank.reference.dry_run({}), self._known_good, budget)

        try:
            failure = self._guarded(task, check)
        except SolutionError as error:
            return ProbeFailure(feedback.tidy(str(error)), "uncorrectable" in str(error))
        return ProbeFailure(failure.feedback, "uncorrectable" in failure.feedback) if failure else None

    def _guarded(self, task: Task, attempt: Callable[[], Result]) -> Result | Verdict:
        self._has_worked, shortages = True, count()

        def synchronized() -> Result:
            self.device.synchronize()  # raises if an earlier task has ruined the CUDA context
            try:
                result = attempt()
            except (DeviceFullError, torch.OutOfMemoryError):  # where a solution filled it, that is a verdict by now
                # After the first, this worker starts afresh, and another program may have let go of its memory.
                refuse_if_too_large(self._preparer.sketch(task), self.device, again=next(shortages) > 0)
                raise
            self.device.release_memory()  # a sampler may be next on this GPU
            return result

        try:
            result = self._retrying(task, synchronized)
        except TaskError as error:
            result = Verdict(status=Status.TASK_ERROR, feedback=feedback.tidy(f"The task is unusable: {error}"))
        if isinstance(result, Verdict) and result.status in (Status.TASK_ERROR, Status.RUNTIME_ERROR):
            self.device.recover_memory()
        return self._stamped(result, task) if isinstance(result, Verdict) else result

    def _stamped(self, verdict: Verdict, task: Task) -> Verdict:
        return replace(
            verdict,
            task_hash=task.hash,
            device=self.device.name,
            gpu=self.device.gpu.name,
            timing_source=self.device.timing_source,
            protocol=self.config.protocol,
            baseline=self.config.baseline,
            dtype=self.config.dtype,
        )

    def _casts_doubt(self, verdict: Verdict) -> bool:
        crashed = verdict.status is Status.RUNTIME_ERROR and bool(_DEVICE_ERROR.search(verdict.feedback))
        on_gpu = isinstance(self.device, MeasuringDevice) and not self.device.is_host
        on_device = on_gpu and bool(verdict.checked_shapes)
        return verdict.status is Status.INFRA_ERROR or (on_device and (crashed or verdict.status is Status.TIMEOUT))

    def _brief(self, task: Task) -> CompileSpec:
        prepared = self._prepare(task, None)
        blank = self._stamped(Verdict(status=Status.NO_CODE, checked_size=_checked_size(prepared)), task)
        if isinstance(prepared, PreparedTask):
            mode = self._bench(StageTimer()).compile_mode
            return CompileSpec(blank, (self.device.gpu, mode, prepared.bank.reference.dry_run({})))
        mode = replace(COMPILE, patience=PATIENCE * self.config.timeout)
        return CompileSpec(blank, (self.device.gpu, mode, prepared.full.reference.dry_run({})))

    def _grade(self, order: GradeRequest, tally: StageTimer) -> Verdict:
        verdict = self._judge(order, tally)
        if verdict.correct and order.regrade:
            verdict = self._judge(order := replace(order, trials=None), tally)
            tally.counts["regraded"] += 1
            tally.counts["disagreed"] += not verdict.correct
        if not (verdict.correct and self.config.other_shapes):
            return verdict
        results = []
        for original, size in self._other_sizes(order.task):
            with suppress(TaskError):  # at this size
                other = self._judge(replace(order, task=size.task), tally, original)
                results.append(OtherShape(size.input_shapes, other.status, other.speedup, other.feedback))
        return replace(verdict, other_shapes=tuple(results), feedback=feedback.with_others(verdict.feedback, results))

    def _other_sizes(self, task: Task) -> Iterator[tuple[MetaTask, MetaTask]]:
        """Each with the size that solutions were written for."""
        if self.config.other_shapes and (original := self._preparer.sketch(task)):
            for size in Sizes(original, self.config, self._seed).unseen(self.config.other_shapes):
                yield original, size

    def _judge(self, order: GradeRequest, tally: StageTimer, original: MetaTask | None = None) -> Verdict:
        with tally.stage("prepare"):
            prepared = self._prepare(order.task, original)
        if order.refusal:
            return replace(order.refusal, checked_size=_checked_size(prepared))
        bench = self._bench(tally, order.trials)
        gaps = tuple(dict.fromkeys((*self._containment_gaps(), *(order.built.containment_gaps if order.built else ()))))
        try:
            observed = again_if_killed(lambda: _observe(bench, prepared, order, resized=bool(original)))
            verdict = conclude(observed, self.device, self.config)
        except SolutionError as error:
            verdict = Verdict(status=error.status, feedback=feedback.on_failure(error, order.code))
        if bench.checked and (notes := notes_on(order.code)):
            verdict = replace(verdict, feedback=feedback.tidy("\n".join((verdict.feedback, *notes))))
        if isinstance(prepared, ShrunkTask) and bench.checked:
            shapes = bench.checked[0 if verdict.correct else -1]
            verdict = replace(verdict, feedback=feedback.with_size(verdict.feedback, shapes))
        return replace(
            verdict,
            containment_gaps=gaps,
            checked_size=_checked_size(prepared),
            checked_shapes=tuple(bench.checked),
            max_trials=order.trials if bench.checked else None,
        )

    def _bench(self, tally: StageTimer, trials: int | None = None) -> Workbench:
        return Workbench(self.fork_server, self.device, self.config, tally, self._values, self._times, trials)

    @property
    def _preparer(self) -> Preparer:
        return Preparer(self.device, self.config, self._seed)

    def _prepare(self, task: Task, original: MetaTask | None) -> PreparedTask | ShrunkTask:
        key = task.hash + (original.task.hash if original else "")
        prepared = self._tasks.pop(key, None) or self._preparer.prepare(task, original)
        while len(self._tasks) >= MAX_PREPARED_TASKS or self._held_bytes() > MAX_PREPARED_BYTES:
            for bank in self._tasks.popitem(last=False)[1].banks:
                self._values.forget(bank.reference.task.hash)
        self._tasks[key] = prepared
        return prepared

    def _held_bytes(self) -> int:
        banks = (bank for task in self._tasks.values() for bank in task.banks)
        return sum(weight.tensor.nbytes for bank in banks for weight in bank.reference.weights)

    def _forget(self) -> None:
        self._tasks: OrderedDict[str, PreparedTask | ShrunkTask] = OrderedDict()
        self._values, self._times = Values(self.config.reuse_gb * 2**30), ReferenceTimes()

    def _restart(self) -> None:
        self._forget()
        self.device.recover_memory()
        super()._restart()


def _observe(bench: Workbench, task: PreparedTask | ShrunkTask, order: GradeRequest, resized: bool) -> Observed:
    bench.checked.clear()
    built = order.built
    parcel = SourceBundle(order.code, artefacts_of(built) if built else {})
    if not bench.can_run:
        raise _only_compiled(bench, task, parcel)
    if isinstance(task, ShrunkTask):  # its rehearsal compiles whatever is missing
        return observe_shrunk(bench, task, parcel)
    if built and not resized:
        budget = replace(built.budget)
    else:
        bench.compile(task.bank.reference.dry_run(task.constants), parcel, budget := bench.budget())
    before = parcel.artefacts
    observed = bench.observe(task, parcel, budget)
    late = (name for name, data in parcel.artefacts.items() if name.endswith(_BUILT) and data != before.get(name))
    bench.tally.counts["late_builds"] += len(list(late))
    return observed


def _only_compiled(bench: Workbench, task: PreparedTask | ShrunkTask, parcel: SourceBundle) -> SolutionError:
    reference = task.full.reference if isinstance(task, ShrunkTask) else task.bank.reference
    reply = bench.compile(reference.dry_run({}), parcel, bench.budget())
    if kernels := feedback.kernels_of(reply.binary):
        lines = (f"It compiles for {bench.device.gpu.name}.", *map(str, kernels))
        return SolutionError(Status.UNVERIFIED, "\n".join(lines))
    reason = (
        f"Before it built a CUDA kernel: {reply.obstacle.message}" if reply.obstacle else "It builds no CUDA kernel."
    )
    return SolutionError(Status.UNVERIFIED, reason)


def _checked_size(task: PreparedTask | ShrunkTask) -> Any:
    return ("shrunk" if isinstance(task, ShrunkTask) else "full") if task.banks else None
