import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def swiglu_kernel(gate_ptr, value_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    gate = tl.load(gate_ptr + offsets, mask=mask).to(tl.float32)
    value = tl.load(value_ptr + offsets, mask=mask).to(tl.float32)
    silu = gate / (1.0 + tl.exp(-gate))
    tl.store(out_ptr + offsets, silu * value, mask=mask)


class ModelNew(nn.Module):
    def forward(self, gate, value):
        gate, value = gate.contiguous(), value.contiguous()
        out = torch.empty_like(gate)
        n = gate.numel()
        swiglu_kernel[(triton.cdiv(n, 2048),)](gate, value, out, n, BLOCK=2048)
        return out
