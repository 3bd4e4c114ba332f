"""The first tier: it compiles for a GPU that it does not have, and never runs a task."""

import pickle
import zlib
from dataclasses import replace

from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.envs.prompts import example_solution
from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, GradeRequest, ProbeFailure, WorkerResult
from kernelgym.grader.stage_timer import StageTimer
from kernelgym.grader.submission import COMPILE, Workbench
from kernelgym.grader.workshop import Workshop, again_if_killed
from kernelgym.runner.scratch import Artefacts, SourceBundle
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict


class Compiler(Workshop):
    def ping(self) -> None:
        """It has no model of GPU to report."""

    def probe(self) -> ProbeFailure | None:
        """What keeps it from starting a runner, if anything."""

        def start() -> None:
            bench = Workbench(self.fork_server, Sim(gpu_spec(self.config.gpu)), self.config)
            with bench.dry_runner(SourceBundle(""), COMPILE, bench.budget()):
                pass

        failure = self._retrying(Task("probe", ""), start)
        return ProbeFailure(failure.feedback) if failure else None

    def build(self, spec: CompileSpec, request: GradeRequest) -> WorkerResult:
        brief, order = spec, request
        tally = StageTimer()
        result = self._retrying(order.task, lambda: self._build(brief, order, tally))
        result = self._unless_our_tools_fail(order.task, result, lambda: self._try_example(brief, order))
        return WorkerResult(result, tally.counts, suspect=isinstance(result, Verdict) and not result.status.scored)

    def _try_example(self, brief: CompileSpec, order: GradeRequest) -> ProbeFailure | None:
        """It is for another task, so only its build counts."""
        example = GradeRequest(order.task, example_solution(self.config.backend))
        result = self._retrying(order.task, lambda: self._build(brief, example, StageTimer()))
        if isinstance(result, Verdict) and result.status in (Status.COMPILE_ERROR, Status.INFRA_ERROR):
            return ProbeFailure(result.feedback)
        return None

    def _build(self, brief: CompileSpec, order: GradeRequest, tally: StageTimer) -> BuildArtefacts | Verdict:
        if order.refusal:
            return replace(brief.base_verdict, status=order.refusal.status, feedback=order.refusal.feedback)
        assert brief.target
        gpu, mode, dry_run = brief.target
        bench, gaps = Workbench(self.fork_server, Sim(gpu), self.config, tally), self._containment_gaps()

        def build() -> BuildArtefacts:
            bench.compile(dry_run, parcel := SourceBundle(order.code), budget := bench.budget(), mode)
            return BuildArtefacts(zlib.compress(pickle.dumps(parcel.artefacts), 1), budget, gaps)

        try:
            return again_if_killed(build)
        except SolutionError as error:
            words = feedback.on_failure(error, order.code)
            return replace(brief.base_verdict, status=error.status, feedback=words, containment_gaps=gaps)


def artefacts_of(built: BuildArtefacts) -> Artefacts:
    """The pickle is a compiler's own, of names and bytes. No runner had a hand in its structure."""
    artefacts: Artefacts = pickle.loads(zlib.decompress(built.artefacts))
    return artefacts
