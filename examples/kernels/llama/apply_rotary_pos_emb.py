import torch
import triton
import triton.language as tl
from torch import nn

ROWS = 32  # for each program. A row is one head at one position


@triton.jit
def rotate_kernel(
    x_ptr, cos_ptr, sin_ptr, y_ptr, batch_stride, head_stride, position_stride, n_rows, heads, length, half,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    mask = (rows < n_rows) & (cols < half)
    position = rows // heads % length
    source = x_ptr + rows // (heads * length) * batch_stride + rows % heads * head_stride + position * position_stride
    first = tl.load(source + cols, mask=mask).to(tl.float32)
    second = tl.load(source + half + cols, mask=mask).to(tl.float32)
    angles = position * 2 * half + cols
    cos_first = tl.load(cos_ptr + angles, mask=mask).to(tl.float32)
    cos_second = tl.load(cos_ptr + half + angles, mask=mask).to(tl.float32)
    sin_first = tl.load(sin_ptr + angles, mask=mask).to(tl.float32)
    sin_second = tl.load(sin_ptr + half + angles, mask=mask).to(tl.float32)
    if BACKWARD:  # the transpose of the rotation
        sin_first, sin_second = -sin_second, -sin_first
    tl.store(y_ptr + rows * 2 * half + cols, first * cos_first - second * sin_first, mask=mask)
    tl.store(y_ptr + rows * 2 * half + half + cols, second * cos_second + first * sin_second, mask=mask)


def rotate(x, cos, sin, backward):
    batch, heads, length, width = x.shape
    y, n_rows = x.new_empty((batch, length, heads, width)), batch * heads * length
    sizes = (*x.stride()[:3], n_rows, heads, length, width // 2)
    blocks = {"ROWS": ROWS, "COLS": triton.next_power_of_2(width // 2)}
    rotate_kernel[(triton.cdiv(n_rows, ROWS),)](x, cos, sin, y, *sizes, BACKWARD=backward, **blocks)
    return y.transpose(1, 2)


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        return rotate(q, cos, sin, False), rotate(k, cos, sin, False)

    @staticmethod
    def backward(ctx, dq, dk):
        return rotate(dq, *ctx.saved_tensors, True), rotate(dk, *ctx.saved_tensors, True), None, None


class ModelNew(nn.Module):
    def forward(self, q, k, cos, sin):
        return Rotary.apply(q, k, cos, sin)
