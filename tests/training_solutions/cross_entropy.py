import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS, COLS = 16, 512


@triton.jit
def forward_kernel(
    logits_ptr, labels_ptr, peak_ptr, total_ptr, loss_ptr, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    starts = logits_ptr + tl.minimum(rows, n_rows - 1) * n_cols
    peak = tl.full((ROWS, 1), -float("inf"), dtype=tl.float32)
    total = tl.zeros((ROWS, 1), dtype=tl.float32)
    for start in range(0, n_cols, COLS):
        cols = start + tl.arange(0, COLS)[None, :]
        logits = tl.load(starts + cols, mask=cols < n_cols, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(logits, axis=1, keep_dims=True))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), axis=1, keep_dims=True)
        peak = new_peak
    labels = tl.load(labels_ptr + rows, mask=rows < n_rows, other=-100)
    chosen = tl.load(starts + labels, mask=labels != -100, other=0.0).to(tl.float32)
    tl.store(loss_ptr + rows, tl.where(labels != -100, peak - chosen + tl.log(total), 0.0), mask=rows < n_rows)
    tl.store(peak_ptr + rows, peak, mask=rows < n_rows)
    tl.store(total_ptr + rows, total, mask=rows < n_rows)


@triton.jit
def mean_kernel(loss_ptr, labels_ptr, mean_ptr, count_ptr, n_rows, BLOCK: tl.constexpr):
    rows = tl.arange(0, BLOCK)
    count = tl.sum((tl.load(labels_ptr + rows, mask=rows < n_rows, other=-100) != -100).to(tl.float32))
    tl.store(mean_ptr, tl.sum(tl.load(loss_ptr + rows, mask=rows < n_rows, other=0.0)) / count)
    tl.store(count_ptr, count)


@triton.jit
def backward_kernel(
    logits_ptr,
    labels_ptr,
    peak_ptr,
    total_ptr,
    count_ptr,
    dmean_ptr,
    dlogits_ptr,
    n_rows,
    n_cols,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    logits = tl.load(logits_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    labels = tl.load(labels_ptr + rows, mask=rows < n_rows, other=-100)
    peak = tl.load(peak_ptr + rows, mask=rows < n_rows, other=0.0)
    total = tl.load(total_ptr + rows, mask=rows < n_rows, other=1.0)
    scale = tl.load(dmean_ptr).to(tl.float32) / tl.load(count_ptr)
    dlogits = tl.exp(logits - peak) / total - tl.where(cols == labels, 1.0, 0.0)
    tl.store(dlogits_ptr + offsets, tl.where(labels != -100, dlogits * scale, 0.0), mask=mask)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, labels):
        n_rows, n_cols = logits.shape
        peak, total, loss = (logits.new_empty(n_rows, dtype=torch.float32) for _ in range(3))
        mean, count = logits.new_empty(()), loss.new_empty(())
        forward_kernel[(triton.cdiv(n_rows, ROWS),)](logits, labels, peak, total, loss, n_rows, n_cols, ROWS, COLS)
        mean_kernel[(1,)](loss, labels, mean, count, n_rows, BLOCK=triton.next_power_of_2(n_rows))
        ctx.save_for_backward(logits, labels, peak, total, count)
        return mean

    @staticmethod
    def backward(ctx, dmean):
        dlogits = torch.empty_like(ctx.saved_tensors[0])
        n_rows, n_cols = dlogits.shape
        grid = (triton.cdiv(n_rows, ROWS), triton.cdiv(n_cols, COLS))
        backward_kernel[grid](*ctx.saved_tensors, dmean, dlogits, n_rows, n_cols, ROWS, COLS)
        return dlogits, None


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        return CrossEntropy.apply(logits.contiguous(), labels.contiguous())
