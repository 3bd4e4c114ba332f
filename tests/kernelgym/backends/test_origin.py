"""A kernel from an installed library is that library's work."""

from tests.support.helpers import solution, task

OUTER = task("return (x[:, :, None] @ x[:, None, :]).relu()", "torch.randn(4, 32)")
LIBRARY = "from torch._native.ops.bmm_outer_product import triton_kernels as library"
PRODUCT = "library.bmm_outer_product(x[:, :, None], x[:, None, :])"
IMPORTED = f"""\
import torch
{LIBRARY}

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {PRODUCT}.relu()
"""
WRAPPED = f"""\
import torch, triton
{LIBRARY}

@triton.jit
def mine(x, out):
    library._bmm_outer_product_kernel(x, x, out, 4, 32, 32, 32, 1, 32, 1, 1024, 32, 1, 32, 32)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        mine[(4,)](x, out := x.new_empty(4, 32, 32))
        return out.relu()
"""


def test_an_imported_kernel_is_no_custom_kernel_unless_the_config_allows_it(grader, configured):
    for code in (IMPORTED, WRAPPED):
        verdict = grader.grade(OUTER, code)
        assert [flag.rule for flag in verdict.flags] == ["no_kernel"], verdict.feedback
        assert "installed library" in verdict.feedback
    assert configured(library_kernels=True).grade(OUTER, IMPORTED).correct


def test_an_imported_kernel_beside_the_solutions_own_is_not_covered(grader):
    code = solution("y = tl.maximum(x, 0.0)", f"x = {PRODUCT}; out = torch.empty_like(x)", preamble=LIBRARY)
    verdict = grader.grade(OUTER, code)
    assert verdict.correct, verdict.feedback
    assert 0.5 < verdict.coverage < 0.7
    assert {row.name: row.custom for row in verdict.profile} == {"kernel": True, "_bmm_outer_product_kernel": False}


def test_a_librarys_helper_function_is_fine(grader):
    helpers = "from torch._inductor.runtime import triton_helpers"
    verdict = grader.grade(task("return x.relu()"), solution("y = triton_helpers.maximum(x, 0.0)", preamble=helpers))
    assert verdict.coverage == 1, verdict.feedback
