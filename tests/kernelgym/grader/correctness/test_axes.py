"""Tasks that rank or multiply along an axis get trials on which a kernel cannot skip work."""

import pytest
import torch

from kernelgym import Task
from kernelgym.grader.correctness.protocols import PROTOCOLS
from tests.kernelgym.grader.correctness.test_tolerance import passes
from tests.kernelgym.grader.helpers import trials_of
from tests.support.helpers import SWISH, task


def best_of_parts(parts, kept=5):
    return parts.topk(kept).values.flatten(1).topk(8).values


@pytest.mark.parametrize(
    ("formula", "shape", "shortcut"),
    [
        ("x.topk(8).values", (2, 4096), lambda x: best_of_parts(x.view(2, 32, 128))),
        ("x.topk(8).values", (2, 4096), lambda x: best_of_parts(x.view(2, 32, 128).mT)),
        ("x.topk(8, 0).values.T", (4096, 2), lambda x: best_of_parts(x.T.reshape(2, 32, 128))),
        ("x.flatten(1).sort(descending=True).values[:, :8]", (2, 32, 128), best_of_parts),
    ],
    ids=["per block", "per lane", "columns", "flattened"],
)
def test_keeping_a_few_candidates_from_each_part_fails(grader, formula, shape, shortcut):
    graded = task(f"return {formula}", f"torch.randn{shape}")
    assert passes(grader, graded, lambda x: eval(formula))
    assert not passes(grader, graded, shortcut)


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("factors", ["x", "(1 - x)", "x.sigmoid()"])
def test_a_product_that_stops_early_fails(configured, factors, dtype):
    grader, graded = configured(dtype=dtype), task(f"return {factors}.cumprod(1)", "torch.rand(8, 2048)")

    def product(columns):
        return lambda x: (eval(factors).double().cumprod(1) * (torch.arange(2048) < columns)).to(x.dtype)

    assert passes(grader, graded, product(2048))
    assert not passes(grader, graded, product(1024))


def test_a_recurrence_that_forgets_its_start_fails(grader):
    loop = "h = torch.ones(4)\nfor t in range(START, 128):\n    h = h * x[:, t].clamp(0, 1) + 1\nreturn h"

    def from_step(start):
        exec(task(loop.replace("START", str(start))).source, names := {})
        return names["Model"]()

    graded = task(loop.replace("START", "0"), "torch.rand(4, 128)")
    assert passes(grader, graded, from_step(0))
    assert not passes(grader, graded, from_step(64))


@pytest.mark.parametrize("graded", [SWISH, task("return x.cumsum(1)"), task("return (x @ x.T)[:, :9].topk(2)[0]")])
def test_other_tasks_get_no_more_trials(grader, graded):
    assert len(trials_of(grader, graded).trials) <= len(PROTOCOLS["strict"].variations)


def test_a_branch_behind_a_faint_weight_cannot_be_dropped(grader):
    weight = "super().__init__(); self.gain = torch.nn.Parameter(torch.full((50,), -1e-5))"
    source = task("return x + self.gain * x.tanh()").source
    graded = Task("faint", source.replace("    def forward", f"    def __init__(self): {weight}\n    def forward"))
    assert not passes(grader, graded, lambda x: x)
