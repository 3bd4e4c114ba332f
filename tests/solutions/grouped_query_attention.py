import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def grouped_query_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, scale, M, N, D, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr
):
    head = tl.program_id(1)
    first = tl.program_id(0) * BLOCK_M
    queries = first + tl.arange(0, BLOCK_M)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (head * M + queries) * D + dims
    mask = (queries < M) & (dims < D)
    q = tl.load(q_ptr + offsets, mask=mask, other=0.0).to(tl.float32) * scale
    peak = tl.full((BLOCK_M, 1), -float("inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK_M, 1), dtype=tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), dtype=tl.float32)
    for start in range(0, N, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        tile = (head * N + keys[:, None]) * D + dims
        in_tile = (keys[:, None] < N) & (dims < D)
        k = tl.load(k_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + tile, mask=in_tile, other=0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(keys[None, :] < N, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True))
        weights = tl.exp(scores - new_peak)
        decay = tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
        acc = acc * decay + tl.dot(weights, v, input_precision="ieee")
        peak = new_peak
    tl.store(out_ptr + offsets, acc / total, mask=mask)


class ModelNew(nn.Module):
    def forward(self, q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        batch, key_heads, N, D = k.shape
        # A group's query heads are adjacent in memory, so they are one long head, and share each tile of keys.
        M = q.shape[1] // key_heads * q.shape[2]
        out = torch.empty_like(q)
        grid = (triton.cdiv(M, 64), batch * key_heads)
        block_d = max(16, triton.next_power_of_2(D))
        grouped_query_attention_kernel[grid](q, k, v, out, D**-0.5, M, N, D, BLOCK_M=64, BLOCK_N=32, BLOCK_D=block_d)
        return out
