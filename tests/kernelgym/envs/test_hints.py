import pytest

from benchmarks import tiny
from kernelgym.envs.prompts import Prompts


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ("2 * x * tl.sigmoid(x)", "The wrong elements are 2 times the right values."),
        ("tl.tanh(x)", "The nearest name that Triton has is triton.language.extra.libdevice.tanh."),
        ("tl.sigmod(x)", "The nearest name that Triton has is tl.sigmoid."),
        ("tl.relu(x)", "Triton has no relu. Use tl.maximum(x, 0)."),
    ],
)
def test_a_hint_is_in_the_default_prompt_and_not_in_the_short_one(grader, value, hint):
    verdict = grader.grade(tiny.TASK, tiny.solution(0, value))
    assert f"\nHint: {hint}" in Prompts().for_feedback(verdict)
    assert Prompts("short").for_feedback(verdict).strip() == verdict.feedback.removesuffix(f"\nHint: {hint}")


def test_a_correct_solution_is_told_its_kernels_times_and_the_config_that_won(grader):
    tuned = "@triton.autotune([triton.Config({'BLOCK': b}, num_warps=2) for b in (1024, 16384)], key=[])\n@triton.jit"
    solution = tiny.solution(0).replace("@triton.jit", tuned).replace(", BLOCK=1024", "")
    verdict = grader.grade(tiny.TASK, solution)
    shown = Prompts().for_feedback(verdict)
    assert "Autotuning chose BLOCK=1024, num_warps=2" in shown
    assert f"Time by kernel (estimated):\n{verdict.solution_ms:.4f} ms, 1x kernel\n" in shown
    assert Prompts("short").for_feedback(verdict).strip() == verdict.feedback
