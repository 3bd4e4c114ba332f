"""An operator's price depends on its work, and not on its spelling or on the mode in which it runs."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from kernelgym.runner.tracer import Tracer
from rewards.evidence import OpKind

A, B, C, IMAGE, FILTERS = map(torch.randn, ((6, 10), (10, 4), (6, 4), (2, 3, 8, 8), (5, 3, 3, 3)))
PRODUCTS = {
    "operator": lambda: A @ B,
    "linear": lambda: F.linear(A, B.T, C[0]),
    "einsum": lambda: torch.einsum("ik,kj->ij", A, B),
    "tensordot": lambda: torch.tensordot(A, B, 1),
    "inner": lambda: torch.inner(A, B.T),
    "in_place": lambda: C.clone().addmm_(A, B),
    "batched_in_place": lambda: C.clone()[None].baddbmm_(A[None], B[None]),
    "summed_batches": lambda: torch.addbmm(C, A.view(6, 2, 5).transpose(0, 1), B.view(2, 5, 4)),
    "out": lambda: torch.matmul(A, B, out=torch.empty(6, 4)),
    "linear_out": lambda: torch.ops.aten.linear.out(A, B.T, out=torch.empty(6, 4)),
    "fused": lambda: torch._addmm_activation(C[0], A, B),
    "by_columns": lambda: [torch.mv(A, column) for column in B.T],
    "convolution": lambda: F.conv1d(A[..., None], B.T[..., None]),
}


def operators(call):
    return Tracer(tf32=False).trace(call, [])[1].of(OpKind.TORCH)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_every_spelling_of_a_product_has_its_flops(product, mode):
    with mode():
        ops = operators(product)
    assert sum(op.flops + op.tensor_flops for op in ops if op.matmul_bits) == 2 * 6 * 10 * 4
    assert all(op.priced for op in ops)


@pytest.mark.parametrize(
    "call",
    [
        lambda: A.T.contiguous(),
        lambda: A.T.reshape(-1),
        lambda: A.to(torch.float64),
        lambda: F.pad(A, (1, 1)),
        lambda: F.layer_norm(A, (10,)),
        lambda: F.max_pool2d(F.conv2d(IMAGE, FILTERS), 2),
        lambda: F.scaled_dot_product_attention(IMAGE, IMAGE, IMAGE),
    ],
)
def test_inference_mode_changes_nothing(call):
    plain = operators(call)
    with torch.inference_mode():
        assert plain and operators(call) == plain
    assert all(op.priced for op in plain)


def test_a_split_composite_operator_still_resolves_conjugates():
    z = torch.randn(4, 4, dtype=torch.complex64)
    with torch.inference_mode():
        traced, _ = Tracer(tf32=False).trace(lambda: torch.linalg.vecdot(z, z), z)
    torch.testing.assert_close(traced, torch.linalg.vecdot(z, z))


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.linalg.matrix_exp(A[:, :6]),
        lambda: torch.conv_tbc(A[None], B[None], C[0]),
        lambda: F.bilinear(A, A, torch.ones(2, 10, 10)),
        lambda: torch.sparse.mm(A.to_sparse(), B),
    ],
)
def test_an_operator_without_a_formula_is_marked(call):
    assert not all(op.priced for op in operators(call))
