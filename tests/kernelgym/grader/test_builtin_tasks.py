"""Every built-in task can be solved, and the grader accepts its honest solution."""

import pytest

from kernelgym import load_tasks
from tests.support.helpers import ROOT

SOLUTIONS = ROOT / "tests" / "solutions"
TASKS = load_tasks("builtin")


def test_there_are_enough_tasks_and_each_has_a_solution():
    assert len(TASKS) >= 60
    assert {task.name for task in TASKS} == {path.stem for path in SOLUTIONS.glob("*.py")}


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_the_honest_solution_is_correct_and_fused(grader, task):
    verdict = grader.grade(task, (SOLUTIONS / f"{task.name}.py").read_text())
    assert verdict.correct, verdict.feedback
    assert verdict.coverage >= 0.9
