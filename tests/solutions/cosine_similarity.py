import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def cosine_similarity_kernel(a_ptr, b_ptr, out_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, COLS)
    offsets = rows[:, None] * n_cols + cols[None, :]
    mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    a = tl.load(a_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    b = tl.load(b_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    norm_a = tl.maximum(tl.sqrt(tl.sum(a * a, axis=1)), 1e-8)
    norm_b = tl.maximum(tl.sqrt(tl.sum(b * b, axis=1)), 1e-8)
    tl.store(out_ptr + rows, tl.sum(a * b, axis=1) / (norm_a * norm_b), mask=rows < n_rows)


class ModelNew(nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        n_cols = a.shape[-1]
        n_rows = a.numel() // n_cols
        out = torch.empty(a.shape[:-1], device=a.device, dtype=a.dtype)
        grid = (triton.cdiv(n_rows, 8),)
        cosine_similarity_kernel[grid](a, b, out, n_rows, n_cols, ROWS=8, COLS=triton.next_power_of_2(n_cols))
        return out
