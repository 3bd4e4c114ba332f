import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def l2_normalise_kernel(x_ptr, out_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, COLS)
    offsets = rows[:, None] * n_cols + cols[None, :]
    mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    length = tl.sqrt(tl.sum(x * x, axis=1))
    tl.store(out_ptr + offsets, x / tl.maximum(length, 1e-12)[:, None], mask=mask)


class ModelNew(nn.Module):
    def forward(self, x):
        x = x.contiguous()
        n_cols = x.shape[-1]
        n_rows = x.numel() // n_cols
        out = torch.empty_like(x)
        grid = (triton.cdiv(n_rows, 8),)
        l2_normalise_kernel[grid](x, out, n_rows, n_cols, ROWS=8, COLS=triton.next_power_of_2(n_cols))
        return out
