"""Every task of `builtin-training` can be solved, with and without its backward pass, in 32 and in 16 bits."""

from functools import cache

import pytest

from benchmarks.common import training_cases
from benchmarks.mutation import ragged_cases
from kernelgym import load_tasks
from kernelgym.tasks.workloads import workloads_of
from tests.support.helpers import ROOT

CHEAP = ("swiglu", "rotary_embedding")
CASES = {case.name: case for case in training_cases()}
RAGGED = {case.name: case for case in ragged_cases()}
NAMES = [pytest.param(name, marks=() if name in CHEAP else pytest.mark.slow) for name in CASES]


@pytest.fixture(scope="module")
def graders(configured):
    return cache(configured)


def test_each_task_has_a_solution_and_a_ragged_workload():
    tasks = load_tasks("builtin-training")
    assert len(tasks) == 10
    assert {task.name for task in tasks} == {path.stem for path in (ROOT / "tests" / "training_solutions").glob("*.py")}
    for task in tasks:
        assert [any(size % 2 for size in spec.axes.values()) for spec in workloads_of(task)] == [False, True, False]


@pytest.mark.parametrize("name", NAMES)
def test_both_passes_are_correct_and_fused_on_every_workload(graders, name):
    verdict = graders(backward=True).grade(CASES[name].task, CASES[name].solution)
    assert verdict.correct and len(verdict.workloads) == 3, verdict.feedback
    assert verdict.coverage >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backward", "dtype"), [(True, "bf16"), (False, None)])
def test_the_ragged_workload_is_correct_in_bfloat16_and_without_gradients(graders, name, backward, dtype):
    verdict = graders(backward=backward, dtype=dtype).grade(RAGGED[name].task, RAGGED[name].solution)
    assert verdict.correct, verdict.feedback


def test_a_trial_whose_gradients_are_ill_conditioned_still_checks_the_output(graders):
    """On huge inputs, PyTorch's own gradients of attention are not finite."""
    case, scores = RAGGED["causal_attention"], "scores = tl.where(keys[None, :] <= queries[:, None], scores,"
    clamped = case.solution.replace(scores, scores.replace(", scores,", ", tl.minimum(scores, 1e8),"))
    clamped = clamped.replace("tl.exp(scores - peak)", "tl.exp(tl.minimum(scores, 1e8) - peak)")
    assert (
        "131072 times as large, with random signs, the output"
        in graders(backward=True).grade(case.task, clamped).feedback
    )
