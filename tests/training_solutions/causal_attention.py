import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def forward_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, peak_ptr, share_ptr, scale, length, D, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr
):
    head = tl.program_id(1) * length
    first = tl.program_id(0) * BLOCK
    queries = first + tl.arange(0, BLOCK)
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (head + queries[:, None]) * D + dims
    mask = (queries[:, None] < length) & (dims < D)
    q = tl.load(q_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    peak = tl.full((BLOCK,), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    acc = tl.zeros((BLOCK, BLOCK_D), dtype=tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        tile = (head + keys[:, None]) * D + dims
        in_tile = (keys[:, None] < length) & (dims < D)
        k = tl.load(k_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(keys[None, :] <= queries[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        acc = acc * decay[:, None] + tl.dot(weights, v, input_precision="ieee")
        peak = new_peak
    tl.store(out_ptr + offsets, acc / total[:, None], mask=mask)
    tl.store(peak_ptr + head + queries, peak, mask=queries < length)
    tl.store(share_ptr + head + queries, 1.0 / total, mask=queries < length)


@triton.jit
def backward_queries_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    peak_ptr,
    share_ptr,
    dout_ptr,
    along_ptr,
    dq_ptr,
    scale,
    length,
    D,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    head = tl.program_id(1) * length
    first = tl.program_id(0) * BLOCK
    queries = first + tl.arange(0, BLOCK)
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (head + queries[:, None]) * D + dims
    mask = (queries[:, None] < length) & (dims < D)
    q = tl.load(q_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    out = tl.load(out_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dout = tl.load(dout_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    peak = tl.load(peak_ptr + head + queries, mask=queries < length, other=0.0)[:, None]
    share = tl.load(share_ptr + head + queries, mask=queries < length, other=0.0)[:, None]
    along = tl.sum(out * dout, axis=1, keep_dims=True)
    dq = tl.zeros((BLOCK, BLOCK_D), dtype=tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        tile = (head + keys[:, None]) * D + dims
        in_tile = (keys[:, None] < length) & (dims < D)
        k = tl.load(k_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        probs = tl.where(keys[None, :] <= queries[:, None], tl.exp(scores - peak) * share, 0.0)
        dscores = probs * (tl.dot(dout, tl.trans(v), input_precision="ieee") - along)
        dq += tl.dot(dscores, k, input_precision="ieee")
    tl.store(dq_ptr + offsets, dq * scale, mask=mask)
    tl.store(along_ptr + head + queries[:, None], along, mask=queries[:, None] < length)


@triton.jit
def backward_keys_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    peak_ptr,
    share_ptr,
    dout_ptr,
    along_ptr,
    dk_ptr,
    dv_ptr,
    scale,
    length,
    D,
    BLOCK: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    head = tl.program_id(1) * length
    first = tl.program_id(0) * BLOCK
    keys = first + tl.arange(0, BLOCK)
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (head + keys[:, None]) * D + dims
    mask = (keys[:, None] < length) & (dims < D)
    k = tl.load(k_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    v = tl.load(v_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dk = tl.zeros((BLOCK, BLOCK_D), dtype=tl.float32)
    dv = tl.zeros((BLOCK, BLOCK_D), dtype=tl.float32)
    for start in range(first, length, BLOCK):
        queries = start + tl.arange(0, BLOCK)
        tile = (head + queries[:, None]) * D + dims
        in_tile = (queries[:, None] < length) & (dims < D)
        q = tl.load(q_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        dout = tl.load(dout_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        peak = tl.load(peak_ptr + head + queries, mask=queries < length, other=0.0)[:, None]
        share = tl.load(share_ptr + head + queries, mask=queries < length, other=0.0)[:, None]
        along = tl.load(along_ptr + head + queries, mask=queries < length, other=0.0)[:, None]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        probs = tl.where(keys[None, :] <= queries[:, None], tl.exp(scores - peak) * share, 0.0)
        dscores = probs * (tl.dot(dout, tl.trans(v), input_precision="ieee") - along)
        dk += tl.dot(tl.trans(dscores), q, input_precision="ieee")
        dv += tl.dot(tl.trans(probs), dout, input_precision="ieee")
    tl.store(dk_ptr + offsets, dk * scale, mask=mask)
    tl.store(dv_ptr + offsets, dv, mask=mask)


def launch(kernel, q, *args):
    batch, heads, length, D = q.shape
    grid = (triton.cdiv(length, 32), batch * heads)
    kernel[grid](q, *args, D**-0.5, length, D, BLOCK=32, BLOCK_D=max(16, triton.next_power_of_2(D)))


class CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        out = torch.empty_like(q)
        peak, share = (q.new_empty(q.shape[:-1], dtype=torch.float32) for _ in range(2))
        launch(forward_kernel, q, k, v, out, peak, share)
        ctx.save_for_backward(q, k, v, out, peak, share)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, peak, share = ctx.saved_tensors
        dout = dout.contiguous()
        dq, dk, dv, along = map(torch.empty_like, (q, k, v, peak))
        launch(backward_queries_kernel, q, k, v, out, peak, share, dout, along, dq)
        launch(backward_keys_kernel, q, k, v, peak, share, dout, along, dk, dv)
        return dq, dk, dv


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        return CausalAttention.apply(q.contiguous(), k.contiguous(), v.contiguous())
