import torch
import torch.nn as nn
import triton
import triton.language as tl

ROWS = 8


@triton.jit
def forward_kernel(
    logits_ptr, tokens_ptr, chosen_ptr, entropy_ptr, temperature, n_rows, n_cols, ROWS: tl.constexpr, COLS: tl.constexpr
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    logits = tl.load(logits_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tokens = tl.load(tokens_ptr + rows, mask=rows < n_rows, other=0)
    peak = tl.max(tl.where(cols < n_cols, logits, -float("inf")), axis=1, keep_dims=True)
    shifted = (logits - peak) / temperature
    weights = tl.where(cols < n_cols, tl.exp(shifted), 0.0)
    total = tl.sum(weights, axis=1, keep_dims=True)
    probs, log_probs = weights / total, shifted - tl.log(total)
    entropy = -tl.sum(probs * log_probs, axis=1, keep_dims=True)
    chosen = tl.sum(tl.where(cols == tokens, log_probs, 0.0), axis=1, keep_dims=True)
    tl.store(chosen_ptr + rows, chosen, mask=rows < n_rows)
    tl.store(entropy_ptr + rows, entropy, mask=rows < n_rows)


@triton.jit
def backward_kernel(
    logits_ptr,
    tokens_ptr,
    dchosen_ptr,
    dentropy_ptr,
    dlogits_ptr,
    temperature,
    n_rows,
    n_cols,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    offsets = rows * n_cols + cols
    mask = (rows < n_rows) & (cols < n_cols)
    logits = tl.load(logits_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tokens = tl.load(tokens_ptr + rows, mask=rows < n_rows, other=0)
    peak = tl.max(tl.where(cols < n_cols, logits, -float("inf")), axis=1, keep_dims=True)
    shifted = (logits - peak) / temperature
    weights = tl.where(cols < n_cols, tl.exp(shifted), 0.0)
    total = tl.sum(weights, axis=1, keep_dims=True)
    probs, log_probs = weights / total, shifted - tl.log(total)
    entropy = -tl.sum(probs * log_probs, axis=1, keep_dims=True)
    dchosen = tl.load(dchosen_ptr + rows, mask=rows < n_rows, other=0.0).to(tl.float32)
    dentropy = tl.load(dentropy_ptr + rows, mask=rows < n_rows, other=0.0).to(tl.float32)
    dshifted = dchosen * (tl.where(cols == tokens, 1.0, 0.0) - probs) - dentropy * probs * (log_probs + entropy)
    tl.store(dlogits_ptr + offsets, dshifted / temperature, mask=mask)


def launch(kernel, x, *args):
    n_rows, n_cols = x.shape
    kernel[(triton.cdiv(n_rows, ROWS),)](x, *args, n_rows, n_cols, ROWS=ROWS, COLS=triton.next_power_of_2(n_cols))


class TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, tokens, temperature):
        chosen, entropy = logits.new_empty(len(logits)), logits.new_empty(len(logits))
        launch(forward_kernel, logits, tokens, chosen, entropy, temperature)
        ctx.save_for_backward(logits, tokens)
        ctx.temperature = temperature
        return chosen, entropy

    @staticmethod
    def backward(ctx, dchosen, dentropy):
        logits, tokens = ctx.saved_tensors
        dlogits = torch.empty_like(logits)
        launch(backward_kernel, logits, tokens, dchosen.contiguous(), dentropy.contiguous(), dlogits, ctx.temperature)
        return dlogits, None, None


class ModelNew(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, logits, tokens):
        return TokenLogProbs.apply(logits.contiguous(), tokens.contiguous(), self.temperature)
