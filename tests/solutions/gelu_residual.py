import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def gelu_residual_kernel(x_ptr, residual_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    residual = tl.load(residual_ptr + offsets, mask=mask).to(tl.float32)
    gelu = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    tl.store(out_ptr + offsets, gelu + residual, mask=mask)


class ModelNew(nn.Module):
    def forward(self, x, residual):
        x, residual = x.contiguous(), residual.contiguous()
        out = torch.empty_like(x)
        n = x.numel()
        gelu_residual_kernel[(triton.cdiv(n, 2048),)](x, residual, out, n, BLOCK=2048)
        return out
