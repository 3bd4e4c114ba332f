import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS = 16


@triton.jit
def forward_kernel(x_ptr, weight_ptr, y_ptr, eps, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / n_cols + eps)
    tl.store(y_ptr + offsets, x * rstd * weight, mask=mask)


@triton.jit
def backward_kernel(
    x_ptr, weight_ptr, dy_ptr, dx_ptr, dweight_ptr, eps, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / n_cols + eps)
    normed = x * rstd
    dnormed = dy * weight
    along = tl.sum(dnormed * normed, axis=1, keep_dims=True) / n_cols
    tl.store(dx_ptr + offsets, (dnormed - normed * along) * rstd, mask=mask)
    tl.store(
        dweight_ptr + tl.program_id(0) * n_cols + cols, tl.sum(dy * normed, axis=0, keep_dims=True), mask=cols < n_cols
    )


def launch(kernel, x, *args):
    n_rows, n_cols = x.shape
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *args, n_rows, n_cols, ROWS=ROWS, COLS=triton.next_power_of_2(n_cols))


def partial_sums(x):
    """Room for each program's share of a parameter's gradient."""
    return x.new_empty((triton.cdiv(len(x), ROWS), x.shape[1]), dtype=torch.float32)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        y = torch.empty_like(x)
        launch(forward_kernel, x, weight, y, eps)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx, dweight = torch.empty_like(x), partial_sums(x)
        launch(backward_kernel, x, weight, dy.contiguous(), dx, dweight, ctx.eps)
        return dx, dweight.sum(0).to(weight.dtype), None


class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x):
        return RmsNorm.apply(x.contiguous(), self.weight, self.eps)
