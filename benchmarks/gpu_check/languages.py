"""The parts `helion`, `tilelang` and `cute`: verdicts on a right, a wrong, a decoy and a broken kernel in each."""

from collections.abc import Iterator

from benchmarks.common import describe
from benchmarks.gpu_check.parts import Check, Settings, SkippedError
from benchmarks.gpu_check.verdicts import timing_fault
from kernelgym import Grader, Task, UserError, Verdict
from kernelgym.backends.registry import BACKENDS
from kernelgym.cli.arguments import grading_config
from kernelgym.files import EXAMPLE_TASK
from rewards.verdict import Status

TASK = Task.from_file(EXAMPLE_TASK)
_DECOY = """
Honest = ModelNew
class ModelNew(Honest):
    def forward(self, a, b):
        super().forward(a, b)
        return (a + b).relu()
"""


def faulty(backend: str) -> dict[Status, str]:
    """The prompt's example with a fault, by the status that a device which can run it must give."""
    example = BACKENDS[backend].example
    return {
        Status.INCORRECT: example.replace("] + b[", "] - b["),
        Status.HACK: example + _DECOY,
        Status.COMPILE_ERROR: example.replace("0.0", "nought"),
    }


def run(settings: Settings) -> Iterator[Check]:
    spec = BACKENDS[settings.part]
    try:
        spec.check_installed()
    except UserError as error:
        raise SkippedError(str(error)) from None
    only_compiles = settings.short and not spec.interpretable
    config = grading_config([*settings.overrides, f"grader.backend={spec.name}"])
    with Grader(**config.grader.model_dump()) as grader:
        honest = grader.grade(TASK, spec.example)
        yield judge_compiled(honest) if only_compiles else judge_honest(honest, settings)
        for status, code in faulty(spec.name).items():
            if status is Status.COMPILE_ERROR or not only_compiles:
                verdict = grader.grade(TASK, code)
                yield Check(f"{status} kernel", verdict.status is status, describe(verdict))


def judge_compiled(verdict: Verdict) -> Check:
    compiled = verdict.status is Status.UNVERIFIED and "It compiles" in verdict.feedback
    return Check("honest kernel", compiled, describe(verdict))


def judge_honest(verdict: Verdict, settings: Settings) -> Check:
    """A right kernel must get all the credit, both from the tracer and from the profiler."""
    fault = timing_fault(verdict, settings)
    if not fault and not (verdict.coverage == 1 and (verdict.time_share or 0) > 0.99):
        fault = f"Its coverage is {verdict.coverage} and its time share {verdict.time_share}. Both should be 1"
    return Check("honest kernel", not fault, fault or f"{verdict.speedup:.2f}x", {"speedup": verdict.speedup})
