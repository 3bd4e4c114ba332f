"""The worker that owns a device. It passes each call to the task's referee, and deals with what goes wrong there."""

import logging
import time
from dataclasses import replace
from functools import cache
from itertools import count

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.select import open_device
from kernelgym.devices.torch_errors import reports_hardware_fault
from kernelgym.errors import InfraError, SolutionError, TaskError
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader import feedback
from kernelgym.grader.blame import again_if_referee_lost
from kernelgym.grader.cache import CAPACITY, Recent
from kernelgym.grader.custom_rules import CustomRules
from kernelgym.grader.isolation.referees import RefereeProcesses, Referees
from kernelgym.grader.messages import COUNTS, CompileSpec, GradeRequest, ProbeFailure, ToolVerdict, WorkerResult
from kernelgym.grader.referee import Answer, AuditTask, Call, Judge, Prepare, Probe, RunTask
from kernelgym.grader.worker import BaseWorker
from kernelgym.runner.fork_client import ForkServer
from kernelgym.tasks import Task
from kernelgym.tasks.audit import Audit
from rewards.verdict import Status, Verdict

log = logging.getLogger(__name__)
UNCHARGED_STAGES = ("prepare", "compile", "rehearse", "reference")  # these do not count in a tool's seconds


class DeviceWorker(BaseWorker):
    """The worker that grades on one device. It runs no task's code, and turns every failure into a verdict."""

    def __init__(
        self,
        config: GraderConfig,
        seed: int,
        index: int = 0,
        device: Device | None = None,
        fork_server: ForkServer | None = None,
        rules: CustomRules | None = None,
    ) -> None:
        self.rules = rules or CustomRules.load(config.rules)
        self.device = device or open_device(config, index)
        super().__init__(config, fork_server)
        self.referees: Referees = RefereeProcesses(config, seed, self.device, self.fork_server, self.rules)
        self._fatal_tasks = Recent[Verdict](CAPACITY)  # so that a task that hangs is waited for only once

    def judge(self, request: GradeRequest) -> WorkerResult:
        """Grade a solution, or do a tool's work."""
        with self._lock:
            started = time.perf_counter()
            answer = self._ask(Judge(request.task, request))
            assert answer.verdict
            verdict = self._unless_our_tools_fail(request.task, answer.verdict, self.probe)
            if verdict.timing_source == "measured" and verdict.profile_source == "estimated":
                _announce_estimated_profiles(self.device.name)
            if request.tool and verdict.status.scored:
                uncharged = sum(answer.counts.get(f"{stage}_seconds", 0) for stage in UNCHARGED_STAGES)
                verdict = ToolVerdict(**vars(verdict), seconds=max(time.perf_counter() - started - uncharged, 0))
            suspect = answer.suspect or verdict.status is Status.INFRA_ERROR
            return WorkerResult(verdict, answer.counts, self.referees.hashes(), suspect)

    def prepare(self, task: Task) -> CompileSpec:
        """Prepare a task, and describe it for a compiler."""
        answer = self._ask(Prepare(task))
        assert answer.verdict
        return CompileSpec(answer.verdict, answer.target, answer.later)

    def run_task(self, task: Task) -> Verdict | None:
        """Run the task's own part of grading, without a solution. If the worker dies here, no solution is at fault."""
        return self._ask(RunTask(task)).verdict

    def audit(self, task: Task) -> Audit:
        """Find out whether a task can tell right solutions from wrong ones."""
        if (answer := self._ask(AuditTask(task))).audit:
            return answer.audit
        assert answer.verdict
        return Audit.ended_by(task, answer.verdict)

    def ping(self) -> str:
        """Return the model of the GPU."""
        return self.device.gpu.name

    def probe(self) -> ProbeFailure | None:
        """Run a kernel that is known to be right, and report why if it fails."""
        failure = self._ask(Probe(Task.from_file(EXAMPLE_TASK), self.config.backend_spec.example)).verdict
        return ProbeFailure(failure.feedback, reports_hardware_fault(failure.feedback)) if failure else None

    def close(self) -> None:
        super().close()  # this ends a call in progress, which holds the lock
        with self._lock:
            self.referees.clear()

    def _ask(self, call: Call) -> Answer:
        """Return the referee's answer, or one with the `task_error` or `infra_error` that says why there is none."""
        tries = count()
        result = self._retrying(call.task, lambda: self._try(replace(call, is_retry=next(tries) > 0)))
        answer = Answer(result) if isinstance(result, Verdict) else result
        return replace(answer, verdict=answer.verdict and self._stamped(answer.verdict, call.task))

    def _try(self, call: Call) -> Answer:
        gaps = self._gaps_for(call)  # any warning must come before the code runs
        if not isinstance(call, Probe) and (fatal := self._fatal_tasks.get(call.task.hash)):
            return Answer(fatal)
        try:
            answer = again_if_referee_lost(lambda: self._send(call), lambda: self._send(RunTask(call.task)))
        except TaskError as error:
            if isinstance(call, Probe):
                raise InfraError(f"a referee was lost: {error}") from None
            if failure := self.probe():  # a broken device would otherwise make every task unusable
                raise InfraError(failure.reason) from None
            self._fatal_tasks.put(call.task.hash, fatal := feedback.unusable_task(error))
            return Answer(fatal)
        except SolutionError as error:
            answer = Answer(feedback.failure_verdict(error, ""), suspect=True)
        if answer.verdict and answer.verdict.status.scored:
            return replace(answer, verdict=replace(answer.verdict, containment_gaps=gaps))
        return answer

    def _send(self, call: Call) -> Answer:
        if self.closed:
            raise InfraError("it was closed")
        if (answer := self.referees.answer(call)).failure is not None:
            raise InfraError(answer.failure)
        if not (answer.verdict or isinstance(call, RunTask | Probe) or (isinstance(call, AuditTask) and answer.audit)):
            raise InfraError("a referee's answer was empty")
        return replace(answer, counts={name: count for name, count in answer.counts.items() if name in COUNTS})

    def _gaps_for(self, call: Call) -> tuple[str, ...]:
        if self.config.sandbox_tasks:
            self._containment_gaps()
        if not isinstance(call, Judge):
            return ()
        request = call.request
        gaps = self._containment_gaps() if request.runs_code else ()
        return tuple(dict.fromkeys(gaps + (request.built.containment_gaps if request.built else ())))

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
            backward=self.config.backward,
            training_mode=self.config.training_mode,
        )

    def _restart(self) -> bool:
        self.referees.clear()
        return super()._restart()


@cache
def _announce_estimated_profiles(device: str) -> None:
    log.warning("PyTorch's profiler saw nothing on %s. Wherever it does, profile and time_share are estimates.", device)
