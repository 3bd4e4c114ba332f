"""The worker that compiles solutions on a CPU, so that no GPU waits for a compiler."""

import pickle
import zlib
from dataclasses import replace

from kernelgym.backends.base import Launching, Mode
from kernelgym.devices.gpus import gpu_spec
from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.blame import again_if_killed
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, GradeRequest, ProbeFailure, WorkerResult
from kernelgym.grader.runners import Runners
from kernelgym.grader.stage_timer import StageTimer
from kernelgym.grader.worker import BaseWorker
from kernelgym.grader.workload_results import failed_at
from kernelgym.runner.scratch import Artefacts, SourceBundle
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict


class Compiler(BaseWorker):
    """A worker that compiles for a GPU which it does not have. It never runs a task's code."""

    def ping(self) -> None:
        """Show that the process is alive. A compiler has no model of GPU to report."""

    def probe(self) -> ProbeFailure | None:
        """Start a runner, and report why if that fails."""

        def start() -> None:
            runners, mode = Runners(self.fork_server, self.config), Mode(Launching.COMPILE_ONLY)
            with runners.dry(gpu_spec(self.config.gpu), SourceBundle(""), mode, runners.budget()):
                pass

        failure = self._retrying(Task("probe", ""), start)
        return ProbeFailure(failure.feedback) if failure else None

    def build(self, spec: CompileSpec, request: GradeRequest) -> WorkerResult:
        """Compile a solution, or give the verdict if it does not compile."""
        spec = spec.shown() if request.tool else spec
        if refusal := request.refusal:
            return WorkerResult(replace(spec.base_verdict, status=refusal.status, feedback=refusal.feedback))
        with (timer := StageTimer()).stage("compile"):
            result = self._retrying(request.task, lambda: self._build(spec, request.code))
        result = self._unless_our_tools_fail(request.task, result, lambda: self._try_example(spec, request.task))
        return WorkerResult(result, timer.counts, suspect=isinstance(result, Verdict) and not result.status.scored)

    def _try_example(self, spec: CompileSpec, task: Task) -> ProbeFailure | None:
        """Report why the prompt's example does not build. It solves another task, so other failures do not count."""
        result = self._retrying(task, lambda: self._build(spec, self.config.backend_spec.example))
        if isinstance(result, Verdict) and result.status in (Status.COMPILE_ERROR, Status.INFRA_ERROR):
            return ProbeFailure(result.feedback)
        return None

    def _build(self, spec: CompileSpec, code: str) -> BuildArtefacts | Verdict:
        assert spec.target
        target, gaps = spec.target, self._containment_gaps()
        try:
            build, _ = again_if_killed(
                lambda: Runners(self.fork_server, self.config).compile(target, code, {}, spec.later)
            )
        except SolutionError as error:
            words = feedback.on_failure(error, code)
            verdict = replace(spec.base_verdict, status=error.status, feedback=words, containment_gaps=gaps)
            return failed_at(0, verdict, verdict.workloads) if verdict.workloads else verdict
        return BuildArtefacts(zlib.compress(pickle.dumps(build.artefacts), 1), build.budget, gaps)


def artefacts_of(built: BuildArtefacts | None) -> Artefacts:
    """Unpack what a compiler built. Unpickling is safe, since the compiler made the pickle and no runner did."""
    artefacts: Artefacts = pickle.loads(zlib.decompress(built.artefacts)) if built else {}
    return artefacts
