"""The first tier: it compiles for a GPU that it does not have, and never runs a task."""

import pickle
import zlib
from dataclasses import replace

from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import SolutionError
from kernelgym.grader import feedback
from kernelgym.grader.orders import Brief, Built, Order, Outcome
from kernelgym.grader.submission import COMPILE, Workbench
from kernelgym.grader.tally import Tally
from kernelgym.grader.workshop import Workshop, again_if_killed
from kernelgym.prompts import example_solution
from kernelgym.runner.scratch import Artefacts, Parcel
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict


class Compiler(Workshop):
    def ping(self) -> None:
        """It has no model of GPU to report."""

    def probe(self) -> str | None:
        """What keeps it from starting a runner, if anything."""

        def start() -> None:
            bench = Workbench(self._template, Sim(gpu_spec(self._config.gpu)), self._config)
            with bench.dry_runner(Parcel(""), COMPILE, bench.budget()):
                pass

        failure = self._retrying(Task("probe", ""), start)
        return failure.feedback if failure else None

    def build(self, brief: Brief, order: Order) -> Outcome:
        tally = Tally()
        result = self._retrying(order.task, lambda: self._build(brief, order, tally))
        result = self._unless_our_tools_fail(order.task, result, lambda: self._try_example(brief, order))
        return Outcome(result, tally.counts, suspect=isinstance(result, Verdict) and not result.status.scored)

    def _try_example(self, brief: Brief, order: Order) -> str | None:
        """It is for another task, so only its build counts."""
        example = Order(order.task, example_solution(self._config.backend))
        result = self._retrying(order.task, lambda: self._build(brief, example, Tally()))
        if isinstance(result, Verdict) and result.status in (Status.COMPILE_ERROR, Status.INFRA_ERROR):
            return result.feedback
        return None

    def _build(self, brief: Brief, order: Order, tally: Tally) -> Built | Verdict:
        if order.refusal:
            return replace(brief.blank, status=order.refusal.status, feedback=order.refusal.feedback)
        assert brief.target
        gpu, mode, dry_run = brief.target
        bench, gaps = Workbench(self._template, Sim(gpu), self._config, tally), self._containment_gaps()

        def build() -> Built:
            bench.compile(dry_run, parcel := Parcel(order.code), budget := bench.budget(), mode)
            return Built(zlib.compress(pickle.dumps(parcel.artefacts), 1), budget, gaps)

        try:
            return again_if_killed(build)
        except SolutionError as error:
            words = feedback.on_failure(error, order.code)
            return replace(brief.blank, status=error.status, feedback=words, containment_gaps=gaps)


def artefacts_of(built: Built) -> Artefacts:
    """The pickle is a compiler's own, of names and bytes. No runner had a hand in its structure."""
    artefacts: Artefacts = pickle.loads(zlib.decompress(built.artefacts))
    return artefacts
