"""Inputs that a reference writes to: state is compared, and working memory is not."""

import pytest
import torch

from kernelgym.grader.correctness.state import state_inputs, unwritten_bytes
from kernelgym.runner.tracer import Tracer
from tests.support.helpers import solution, task

ROWS = torch.tensor([1, 5])


def traced(body):
    exec(f"def forward(x, y, z, bias):\n    {body}", names := {"torch": torch, "rows": ROWS})
    inputs = [*(torch.randn(400, 8) for _ in range(3)), torch.randn(8)]
    return Tracer(tf32=False).trace(lambda: names["forward"](*inputs), inputs)[1], inputs


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ("z.mul_(0.9).add_(y); return x - 0.1 * z", (2,)),
        ("y.lerp_(x, 0.1); return x - y", (1,)),
        ("out = x * y; x += 1; return out", (0,)),
        ("x[rows] = y[:2]; return z @ x.T", (0,)),
        ("new = (x + y).tanh(); y.copy_(new); return new", (1,)),
        ("x += y; return x", ()),
        ("x.mul_(2).add_(y); return x * z", ()),
        ("y += x; return y.softmax(1) * z", ()),
        ("y.mul_(2).add_(x); return y.softmax(1) + bias", ()),
        ("return x * torch.nn.functional.silu(y, inplace=True)", ()),
        ("x[x < 0] = 0; return x + y", ()),
        ("x[:, :4] += y[:, :4]; return x * z", ()),
    ],
)
def test_state_is_told_from_working_memory(body, state):
    assert state_inputs(*traced(body)) == state


@pytest.mark.parametrize(
    ("body", "most"),
    [("x[rows] = y[:2]; return x", True), ("x[:2] = y[:2]; return x", True), ("return x.neg_()", False)],
)
def test_the_time_limit_leaves_out_what_a_cache_keeps(body, most):
    assert (unwritten_bytes(traced(body)[0]) > 12000) == most


def test_only_strict_requires_the_update(grader, configured):
    graded = task("y = x * 3\nx.add_(1)\nreturn y")
    skipping, updating = solution("y = x * 3"), solution("y = x * 3\ntl.store(x_ptr + i, x + 1, mask=i < n)")
    verdict = grader.grade(graded, skipping)
    assert verdict.status == "incorrect" and "input 0" in verdict.feedback
    assert grader.grade(graded, updating).correct
    assert configured(protocol="kernelbench").grade(graded, skipping).correct


def test_a_large_task_may_return_nothing_but_its_update(grader):
    code = solution("y = x * 3", before="out = x").replace("return out", "return None")
    verdict = grader.grade(task("x.mul_(3)", "torch.randn(2**22)"), code)
    assert verdict.correct, verdict.feedback


def test_a_few_rows_stored_in_a_cache_are_no_token(grader):
    code = solution("y = x * 3", before="cache, out, x = x, x[0], x[1]", after="out = cache")
    verdict = grader.grade(task("x[0] = x[1] * 3\nreturn x", "torch.randn(2000, 8)"), code)
    assert verdict.correct, verdict.feedback
