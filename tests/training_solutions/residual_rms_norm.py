import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS = 16


@triton.jit
def forward_kernel(
    x_ptr,
    residual_ptr,
    weight_ptr,
    y_ptr,
    total_ptr,
    rstd_ptr,
    eps,
    n_rows,
    n_cols,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    residual = tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    total = x + residual
    rstd = tl.rsqrt(tl.sum(total * total, axis=1, keep_dims=True) / n_cols + eps)
    tl.store(y_ptr + offsets, total * rstd * weight, mask=mask)
    tl.store(total_ptr + offsets, total, mask=mask)
    tl.store(rstd_ptr + rows, rstd, mask=rows < n_rows)


@triton.jit
def backward_kernel(
    total_ptr,
    weight_ptr,
    rstd_ptr,
    dy_ptr,
    dtotal_ptr,
    dx_ptr,
    dweight_ptr,
    n_rows,
    n_cols,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    total = tl.load(total_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dtotal = tl.load(dtotal_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + rows, mask=rows < n_rows, other=0.0)
    normed = total * rstd
    dnormed = dy * weight
    along = tl.sum(dnormed * normed, axis=1, keep_dims=True) / n_cols
    tl.store(dx_ptr + offsets, (dnormed - normed * along) * rstd + dtotal, mask=mask)
    tl.store(
        dweight_ptr + tl.program_id(0) * n_cols + cols, tl.sum(dy * normed, axis=0, keep_dims=True), mask=cols < n_cols
    )


def launch(kernel, x, *args):
    n_rows, n_cols = x.shape
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *args, n_rows, n_cols, ROWS=ROWS, COLS=triton.next_power_of_2(n_cols))


def partial_sums(x):
    """Room for each program's share of a parameter's gradient."""
    return x.new_empty((triton.cdiv(len(x), ROWS), x.shape[1]), dtype=torch.float32)


class ResidualRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        y, total, rstd = torch.empty_like(x), torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        launch(forward_kernel, x, residual, weight, y, total, rstd, eps)
        ctx.save_for_backward(total, weight, rstd)
        return y, total

    @staticmethod
    def backward(ctx, dy, dtotal):
        total, weight, rstd = ctx.saved_tensors
        dx, dweight = torch.empty_like(total), partial_sums(total)
        launch(backward_kernel, total, weight, rstd, dy.contiguous(), dtotal.contiguous(), dx, dweight)
        return dx, dx, dweight.sum(0).to(weight.dtype), None


class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x, residual):
        return ResidualRmsNorm.apply(x.contiguous(), residual.contiguous(), self.weight, self.eps)
