"""Inputs reach the reference and the solution with the strides that the task gave them."""

import pytest
import torch

from kernelgym.runner.layout import Layout, mapped, stored
from tests.support.helpers import HONEST, solution, task

VIEWS = {
    "sliced": "torch.randn(12, 70)[:, 3:43]",
    "expanded": "torch.randn(1, 40).expand(12, 40)",
    "windows": "torch.randn(62).unfold(0, 40, 2)",
    "windows with gaps": "torch.randn(200)[::2].unfold(0, 40, 5)",
    "misaligned": "torch.randn(481)[1:].view(12, 40)",
    "transposed": "torch.randn(40, 12).T",
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("function", [torch.clone, torch.Tensor.double, torch.neg])
def test_a_copy_keeps_the_layout_and_shares_no_memory(view, function):
    x = eval(view)
    copy = mapped(x, function)
    assert Layout.of(copy) == Layout.of(x)
    assert (copy.stride(), copy.storage_offset()) == (x.stride(), x.storage_offset())
    assert torch.equal(copy, function(x))
    stored(copy).mul_(2)
    assert torch.equal(copy, 2 * function(x))


def by_strides(x):
    """A solution that insists on this tensor's strides, and reads through them."""
    check = f"assert (x.stride(), x.storage_offset()) == {(x.stride(), x.storage_offset())}"
    code = solution("y = x.to(tl.float32) * 3", before=f"{check}\nout = x.new_empty(x.shape)")
    return code.replace("x_ptr + i", f"x_ptr + i // 40 * {x.stride(0)} + i % 40 * {x.stride(1)}")


@pytest.mark.parametrize("dtype", [None, pytest.param("bf16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_both_sides_get_the_tasks_strides(configured, view, dtype):
    x = eval(view)
    strided = task(f"assert x.stride() == {x.stride()}\nreturn x * 3", view)
    verdict = configured(dtype=dtype).grade(strided, by_strides(x))
    assert verdict.correct, verdict.feedback


@pytest.mark.parametrize(
    ("name", "status"), [("sliced", "incorrect"), ("expanded", "runtime_error"), ("windows", "runtime_error")]
)
def test_reading_a_strided_input_as_if_dense_fails(grader, name, status):
    assert grader.grade(task(inputs=VIEWS[name]), HONEST).status == status
