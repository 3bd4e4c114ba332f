import torch
import triton
import triton.language as tl
from torch import nn

ROWS = 4  # for each program


@triton.jit
def forward_kernel(x_ptr, weight_ptr, y_ptr, eps, n_rows, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < width)
    x = tl.load(x_ptr + rows * width + cols, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / width + eps)
    tl.store(y_ptr + rows * width + cols, x * scale * weight, mask=mask)


@triton.jit
def backward_kernel(
    x_ptr, weight_ptr, dy_ptr, dx_ptr, sums_ptr, eps, n_rows, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < width)
    x = tl.load(x_ptr + rows * width + cols, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + rows * width + cols, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    # Computing the scale again is cheaper than saving it.
    scale = tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / width + eps)
    normed = x * scale
    along = tl.sum(dy * weight * normed, axis=1, keep_dims=True) / width
    tl.store(dx_ptr + rows * width + cols, (dy * weight - normed * along) * scale, mask=mask)
    tl.store(sums_ptr + tl.program_id(0) * width + cols, tl.sum(dy * normed, axis=0, keep_dims=True), mask=cols < width)


def launch(kernel, x, *arguments):
    width = x.shape[-1]
    n_rows = x.numel() // width
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *arguments, n_rows, width, ROWS=ROWS, COLS=triton.next_power_of_2(width))


class Norm(torch.autograd.Function):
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
        dx = torch.empty_like(x)
        sums = x.new_empty((triton.cdiv(x.numel() // len(weight), ROWS), len(weight)), dtype=torch.float32)
        launch(backward_kernel, x, weight, dy.contiguous(), dx, sums, ctx.eps)
        return dx, sums.sum(0).to(weight.dtype), None


class ModelNew(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, hidden_states):
        return Norm.apply(hidden_states, self.weight, 1e-5)
