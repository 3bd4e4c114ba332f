"""Complex weights, inputs and outputs."""

import pytest
import torch

from kernelgym import Task
from kernelgym.runner.dtypes import cast_weights
from tests.kernelgym.grader.correctness.test_tolerance import passes
from tests.support.helpers import solution, task

COMPLEX = "torch.randn(20, 50, dtype=torch.cfloat)"


@pytest.mark.parametrize(("dtype", "wanted"), [(torch.float64, torch.complex128), (torch.bfloat16, torch.complex64)])
def test_a_cast_keeps_the_imaginary_part(dtype, wanted):
    model = torch.nn.Linear(2, 2)
    model.gain, model.phase = torch.nn.Parameter(torch.tensor([1 + 2j])), torch.nn.Buffer(torch.tensor([3j]))
    cast_weights(model, dtype)
    assert (model.weight.dtype, model.gain.dtype, model.phase.dtype) == (dtype, wanted, wanted)
    assert (model.gain.item(), model.phase.item()) == (1 + 2j, 3j)


def test_a_kernel_may_take_and_return_complex_tensors(grader):
    init = (
        "    def __init__(self): super().__init__(); self.w = torch.nn.Parameter(torch.tensor([3j]))\n    def forward"
    )
    graded = Task("complex", task("return x * self.w", COMPLEX).source.replace("    def forward", init))
    before = "x, out = torch.view_as_real(x), torch.view_as_real(out)"
    rotated = "y = tl.load(x_ptr + (i ^ 1), mask=i < n) * tl.where(i % 2 == 0, SIGN, 3.0)"
    for sign, status in ("-3.0", "correct"), ("3.0", "incorrect"):
        verdict = grader.grade(
            graded, solution(rotated.replace("SIGN", sign), before, "out = torch.view_as_complex(out)")
        )
        assert verdict.status == status, verdict.feedback


def test_complex_inputs_are_varied(grader):
    graded = task("return x.real.relu()", "torch.rand(20, 50, dtype=torch.cfloat).conj()")
    assert passes(grader, graded, lambda x: x.real.relu())
    assert not passes(grader, graded, lambda x: x.real)


def test_a_complex_product_may_use_tf32(grader):
    def cut(x):
        return torch.view_as_complex((torch.view_as_real(x).view(torch.int32) & -(2**13)).view(torch.float32))

    assert passes(grader, task("return x @ x.mH", COMPLEX), lambda x: cut(x) @ cut(x).mH)
