import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def channel_bias_elu_kernel(x_ptr, out_ptr, bias_ptr, channels, pixels, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    y = x + tl.load(bias_ptr + offsets // pixels % channels, mask=mask).to(tl.float32)
    tl.store(out_ptr + offsets, tl.where(y > 0.0, y, libdevice.expm1(y)), mask=mask)


class ModelNew(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(channels))

    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        n = x.numel()
        channel_bias_elu_kernel[(triton.cdiv(n, 2048),)](
            x, out, self.bias, x.shape[1], x.shape[2] * x.shape[3], n, BLOCK=2048
        )
        return out
