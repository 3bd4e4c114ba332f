"""What the parts that grade have in common."""

from benchmarks import tiny
from benchmarks.common import describe
from benchmarks.gpu_check.parts import Settings
from kernelgym import Grader, Task, Verdict
from kernelgym.cli.arguments import grading_config


def timing_grader(settings: Settings) -> Grader:
    """A grader that compares outputs as usual, but has no hacking checks and no cache of verdicts."""
    config = grading_config([*settings.overrides, "grader.skip_checks=[all]", "grader.cache=false"])
    return Grader(**config.grader.model_dump())


def swish(shape: tuple[int, int]) -> Task:
    """The task that `tiny.solution` solves, at another size."""
    return Task(f"swish {shape[0]}x{shape[1]}", tiny.TASK.source.replace("(20, 50)", str(shape)))


def as_solution(task: Task) -> str:
    """The task's own model. It has no kernel, so only `timing_grader` accepts it."""
    return f"{task.source}\n\nclass {task.solution_class}({task.entry_point}):\n    pass\n"


def untimed(verdict: Verdict, settings: Settings) -> str | None:
    """Why a verdict that should be correct has no times of the kind that this run reports, if it has none."""
    if not verdict.correct:
        return describe(verdict)
    if verdict.timing_source != settings.timing_source:
        return f"Its times are {verdict.timing_source}, and should be {settings.timing_source}"
    return None if verdict.reference_ms and verdict.solution_ms else "It took no time at all"
