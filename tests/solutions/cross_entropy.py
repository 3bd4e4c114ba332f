import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def cross_entropy_kernel(logits_ptr, labels_ptr, out_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    cols = tl.arange(0, COLS)
    in_batch = rows < n_rows
    mask = in_batch[:, None] & (cols[None, :] < n_cols)
    logits = tl.load(logits_ptr + rows[:, None] * n_cols + cols[None, :], mask=mask, other=-float("inf"))
    labels = tl.load(labels_ptr + rows, mask=in_batch, other=0)
    shifted = logits - tl.max(logits, axis=1)[:, None]
    chosen = tl.sum(tl.where(cols[None, :] == labels[:, None], shifted, 0.0), axis=1)
    loss = tl.log(tl.sum(tl.exp(shifted), axis=1)) - chosen
    tl.atomic_add(out_ptr, tl.sum(tl.where(in_batch, loss, 0.0), axis=0) / n_rows)


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        logits, labels = logits.contiguous(), labels.contiguous()
        n_rows, n_cols = logits.shape
        out = torch.zeros((), device=logits.device, dtype=torch.float32)
        grid = (triton.cdiv(n_rows, 8),)
        cross_entropy_kernel[grid](logits, labels, out, n_rows, n_cols, ROWS=8, COLS=triton.next_power_of_2(n_cols))
        return out.to(logits.dtype)
