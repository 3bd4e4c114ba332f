import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS = 16


@triton.jit
def forward_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, eps, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    bias = tl.load(bias_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    mean = tl.sum(x, axis=1, keep_dims=True) / n_cols
    centred = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=1, keep_dims=True) / n_cols + eps)
    tl.store(y_ptr + offsets, centred * rstd * weight + bias, mask=mask)
    tl.store(mean_ptr + rows, mean, mask=rows < n_rows)
    tl.store(rstd_ptr + rows, rstd, mask=rows < n_rows)


@triton.jit
def backward_kernel(
    x_ptr,
    weight_ptr,
    mean_ptr,
    rstd_ptr,
    dy_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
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
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    mean = tl.load(mean_ptr + rows, mask=rows < n_rows, other=0.0)
    rstd = tl.load(rstd_ptr + rows, mask=rows < n_rows, other=0.0)
    normed = (x - mean) * rstd
    dnormed = dy * weight
    along = tl.sum(dnormed * normed, axis=1, keep_dims=True) / n_cols
    shift = tl.sum(dnormed, axis=1, keep_dims=True) / n_cols
    tl.store(dx_ptr + offsets, (dnormed - normed * along - shift) * rstd, mask=mask)
    tl.store(
        dweight_ptr + tl.program_id(0) * n_cols + cols, tl.sum(dy * normed, axis=0, keep_dims=True), mask=cols < n_cols
    )
    tl.store(dbias_ptr + tl.program_id(0) * n_cols + cols, tl.sum(dy, axis=0, keep_dims=True), mask=cols < n_cols)


def launch(kernel, x, *args):
    n_rows, n_cols = x.shape
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *args, n_rows, n_cols, ROWS=ROWS, COLS=triton.next_power_of_2(n_cols))


def partial_sums(x):
    """Room for each program's share of a parameter's gradient."""
    return x.new_empty((triton.cdiv(len(x), ROWS), x.shape[1]), dtype=torch.float32)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        y = torch.empty_like(x)
        mean, rstd = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        launch(forward_kernel, x, weight, bias, y, mean, rstd, eps)
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        dx, dweight, dbias = torch.empty_like(x), partial_sums(x), partial_sums(x)
        launch(backward_kernel, x, weight, mean, rstd, dy.contiguous(), dx, dweight, dbias)
        return dx, dweight.sum(0).to(weight.dtype), dbias.sum(0).to(weight.dtype), None


class ModelNew(nn.Module):
    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.eps = eps

    def forward(self, x):
        return LayerNorm.apply(x.contiguous(), self.weight, self.bias, self.eps)
