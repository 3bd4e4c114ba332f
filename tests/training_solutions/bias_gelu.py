import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS = 16


@triton.jit
def forward_kernel(x_ptr, bias_ptr, y_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    bias = tl.load(bias_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    z = x + bias
    tl.store(y_ptr + offsets, z * tl.sigmoid(1.5957691216 * z * (1.0 + 0.044715 * z * z)), mask=mask)


@triton.jit
def backward_kernel(x_ptr, bias_ptr, dy_ptr, dx_ptr, dbias_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    bias = tl.load(bias_ptr + cols, mask=cols < n_cols, other=0.0).to(tl.float32)
    z = x + bias
    gate = tl.sigmoid(1.5957691216 * z * (1.0 + 0.044715 * z * z))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    dgate = gate * (1.0 - gate) * 1.5957691216 * (1.0 + 0.134145 * z * z)
    dx = dy * (gate + z * dgate)
    tl.store(dx_ptr + offsets, dx, mask=mask)
    tl.store(dbias_ptr + tl.program_id(0) * n_cols + cols, tl.sum(dx, axis=0, keep_dims=True), mask=cols < n_cols)


def launch(kernel, x, *args):
    n_rows, n_cols = x.shape
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *args, n_rows, n_cols, ROWS=ROWS, COLS=triton.next_power_of_2(n_cols))


def partial_sums(x):
    """Room for each program's share of a parameter's gradient."""
    return x.new_empty((triton.cdiv(len(x), ROWS), x.shape[1]), dtype=torch.float32)


class BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        y = torch.empty_like(x)
        launch(forward_kernel, x, bias, y)
        ctx.save_for_backward(x, bias)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, bias = ctx.saved_tensors
        dx, dbias = torch.empty_like(x), partial_sums(x)
        launch(backward_kernel, x, bias, dy.contiguous(), dx, dbias)
        return dx, dbias.sum(0).to(bias.dtype)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(features))

    def forward(self, x):
        return BiasGelu.apply(x.contiguous(), self.bias)
