"""Helpers for the parts that grade solutions."""

from benchmarks import tiny
from benchmarks.common import describe
from benchmarks.gpu_check.parts import Settings
from kernelgym import Grader, Task, Verdict
from kernelgym.cli.arguments import grading_config


def timing_grader(settings: Settings) -> Grader:
    """Make a grader that compares outputs as usual, but has no hacking checks and no cache of verdicts."""
    config = grading_config([*settings.overrides, "grader.skip_checks=[all]", "grader.cache=false"])
    return Grader(**config.grader.model_dump())


def swish(shape: tuple[int, int]) -> Task:
    """Make the task that `tiny.solution` solves, at another size."""
    return Task(f"swish {shape[0]}x{shape[1]}", tiny.TASK.source.replace("(20, 50)", str(shape)))


def as_solution(task: Task) -> str:
    """Return the task's own model as a solution. It has no kernel, so only `timing_grader` accepts it."""
    return f"{task.source}\n\nclass {task.solution_class}({task.entry_point}):\n    pass\n"


def timing_fault(verdict: Verdict, settings: Settings) -> str | None:
    """Return why a verdict is not correct with times from the expected source, or None if it is."""
    if not verdict.correct:
        return describe(verdict)
    if verdict.timing_source != settings.timing_source:
        return f"Its times are {verdict.timing_source}, and should be {settings.timing_source}"
    return None if verdict.reference_ms and verdict.solution_ms else "It took no time at all"
