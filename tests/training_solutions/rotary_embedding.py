import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def forward_kernel(x_ptr, cos_ptr, sin_ptr, y_ptr, n_rows, length, half, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * 2 * half + cols
    angles = rows % length * half + cols
    mask = (rows < n_rows) & (cols < half)
    cos = tl.load(cos_ptr + angles, mask=mask).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=mask).to(tl.float32)
    first = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    second = tl.load(x_ptr + offsets + half, mask=mask).to(tl.float32)
    tl.store(y_ptr + offsets, first * cos - second * sin, mask=mask)
    tl.store(y_ptr + offsets + half, second * cos + first * sin, mask=mask)


@triton.jit
def backward_kernel(dy_ptr, cos_ptr, sin_ptr, dx_ptr, n_rows, length, half, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * 2 * half + cols
    angles = rows % length * half + cols
    mask = (rows < n_rows) & (cols < half)
    cos = tl.load(cos_ptr + angles, mask=mask).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=mask).to(tl.float32)
    first = tl.load(dy_ptr + offsets, mask=mask).to(tl.float32)
    second = tl.load(dy_ptr + offsets + half, mask=mask).to(tl.float32)
    tl.store(dx_ptr + offsets, first * cos + second * sin, mask=mask)
    tl.store(dx_ptr + offsets + half, second * cos - first * sin, mask=mask)


def rotated(kernel, x, cos, sin):
    length, half = cos.shape
    out, n_rows = torch.empty_like(x), len(x) * length
    kernel[(triton.cdiv(n_rows, 64),)](
        x, cos, sin, out, n_rows, length, half, ROWS=64, COLS=triton.next_power_of_2(half)
    )
    return out


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        ctx.save_for_backward(cos, sin)
        return rotated(forward_kernel, x, cos, sin)

    @staticmethod
    def backward(ctx, dy):
        return rotated(backward_kernel, dy.contiguous(), *ctx.saved_tensors), None, None


class ModelNew(nn.Module):
    def forward(self, x, cos, sin):
        return Rotary.apply(x.contiguous(), cos.contiguous(), sin.contiguous())
