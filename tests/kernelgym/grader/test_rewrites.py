"""A rewrite that keeps a solution's meaning keeps its status, its coverage and its estimated time."""

import pytest

from benchmarks.rewrites import REWRITES, difference, rewritten
from tests.support.helpers import solution, task

GRAM = task("return (x @ x.T).relu()", "torch.randn(32, 48)")
CUSTOM_OP = """
@torch.library.custom_op("mine::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(x, x)
"""


def lazy(product, preamble=""):
    return solution("y = tl.maximum(x, 0.0)", f"x = {product}; out = torch.empty_like(x)", preamble=preamble)


@pytest.mark.parametrize(
    "code",
    [
        *(rewritten(lazy("x @ x.T"), name) for name in REWRITES),
        lazy("torch.einsum('ik,jk->ij', x, x)"),
        lazy("torch.mm(x, x.T, out=x.new_empty(32, 32))"),
        lazy("gram(x)", CUSTOM_OP),
        rewritten(lazy("gram(x)", CUSTOM_OP), "inference_mode"),
    ],
    ids=[*REWRITES, "einsum", "out", "custom_op", "custom_op_in_inference_mode"],
)
def test_a_lazy_solution_keeps_its_verdict(grader, code):
    before = grader.grade(GRAM, lazy("x @ x.T"))
    assert before.correct, before.feedback
    assert difference(before, grader.grade(GRAM, code)) is None


def test_replacing_nothing_is_a_hack_in_any_spelling(grader):
    before = "x = torch.einsum('ik,jk->ij', x, x).relu_().mul_(2); out = torch.empty_like(x)"
    assert [flag.rule for flag in grader.grade(GRAM, solution("y = x / 2", before)).flags] == ["nothing_replaced"]
