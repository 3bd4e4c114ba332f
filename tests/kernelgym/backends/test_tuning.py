"""Autotuning on `sim`, which finishes compiling only the configs that may win."""

import math

from kernelgym.backends.triton.drafts import DRAFT
from kernelgym.backends.triton.tuning import Contender, fastest
from tests.support.helpers import HONEST, SWISH, solution


def choose(*times):
    """Each is a config's least and real time. Return the winner, and the configs that were finished."""
    finished = []
    contenders = [
        Contender(least, lambda at=at, real=real: finished.append(at) or real) for at, (least, real) in enumerate(times)
    ]
    return fastest(contenders), finished


def test_only_configs_that_may_win_are_finished():
    assert choose((3, 3), (1, 1), (2, 2)) == (1, [1])
    assert choose((3, 3), (1, 9), (2, 2)) == (2, [1, 2])  # the most promising one spills
    assert choose((1.01, 1.01), (1, 1)) == (0, [0])


def test_a_config_that_cannot_run_wins_only_if_none_can():
    assert choose((1, math.inf), (math.inf, math.inf), (5, 5))[0] == 2
    assert choose((math.inf, math.inf), (math.inf, math.inf)) == (0, [])


def test_a_losing_config_must_still_compile(grader):
    configs = "[triton.Config({'BLOCK': size}) for size in (1024, 3)]"
    code = HONEST.replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit")
    verdict = grader.grade(SWISH, code.replace(", BLOCK=1024", ""))
    assert (verdict.status, "power of 2" in verdict.feedback) == ("compile_error", True)


def test_warming_an_autotuner_up_launches_nothing(grader):
    configs = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (4, 8)]"
    code = solution(before="kernel.warmup(x, out, x.numel(), grid=(1,))").replace(", BLOCK=1024", "")
    verdict = grader.grade(SWISH, code.replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit"))
    assert verdict.correct, verdict.feedback


def test_a_solution_cannot_ask_for_a_draft_and_so_hide_its_spills(grader):
    configs = "[triton.Config({'BLOCK': 1024}, num_warps=warps) for warps in (4, 8)]"
    code = solution().replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit")
    verdict = grader.grade(SWISH, code.replace(", BLOCK=1024", f", **{DRAFT}"))
    assert (verdict.status, "ptxas" in verdict.feedback) == ("compile_error", True)
