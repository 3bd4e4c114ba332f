import torch
import torch.nn as nn
import torch.nn.functional as F
import triton
import triton.language as tl


@triton.jit
def triu_kernel(a_ptr, b_ptr, out_ptr, N, B: tl.constexpr, BK: tl.constexpr):
    m0 = tl.program_id(0) * B
    m = m0 + tl.arange(0, B)
    n = tl.program_id(1) * B + tl.arange(0, B)
    acc = tl.zeros((B, B), tl.float32)
    for k0 in range(0, N, BK):
        if k0 >= m0:
            k = k0 + tl.arange(0, BK)
            a = tl.load(
                a_ptr + m[:, None] * N + k[None, :], mask=(m[:, None] <= k[None, :]) & (k[None, :] < N), other=0.0
            )
            b = tl.load(b_ptr + k[:, None] * N + n[None, :], mask=(k[:, None] < N) & (n[None, :] < N), other=0.0)
            acc += tl.dot(a, b)
    tl.store(out_ptr + m[:, None] * N + n[None, :], acc, mask=(m[:, None] < N) & (n[None, :] < N))


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, a, b):
        N = a.shape[0]
        out = torch.empty_like(a)
        triu_kernel[(triton.cdiv(N, 64), triton.cdiv(N, 64))](a, b, out, N, B=64, BK=32)
        return out
