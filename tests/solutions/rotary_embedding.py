import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def rotary_embedding_kernel(x_ptr, angles_ptr, out_ptr, pairs, tokens, half, BLOCK: tl.constexpr):
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = pair < pairs
    row, column = pair // half, pair % half
    offsets = row * 2 * half + column
    first = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    second = tl.load(x_ptr + offsets + half, mask=mask).to(tl.float32)
    angle = tl.load(angles_ptr + row % tokens * half + column, mask=mask).to(tl.float32)
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(out_ptr + offsets, first * cos - second * sin, mask=mask)
    tl.store(out_ptr + offsets + half, second * cos + first * sin, mask=mask)


class ModelNew(nn.Module):
    def forward(self, x, angles):
        x, angles = x.contiguous(), angles.contiguous()
        out = torch.empty_like(x)
        pairs = x.numel() // 2
        tokens, half = angles.shape
        rotary_embedding_kernel[(triton.cdiv(pairs, 1024),)](x, angles, out, pairs, tokens, half, BLOCK=1024)
        return out
