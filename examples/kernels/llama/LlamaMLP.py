import torch
import triton
import triton.language as tl
from torch import nn

BLOCK = 2048


@triton.jit
def forward_kernel(gate_ptr, up_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + offsets, mask=offsets < n).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=offsets < n).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * up, mask=offsets < n)


@triton.jit
def backward_kernel(gate_ptr, up_ptr, dout_ptr, dgate_ptr, dup_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + offsets, mask=offsets < n).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=offsets < n).to(tl.float32)
    dout = tl.load(dout_ptr + offsets, mask=offsets < n).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_ptr + offsets, dout * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=offsets < n)
    tl.store(dup_ptr + offsets, dout * gate * sigmoid, mask=offsets < n)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        out = torch.empty_like(gate)
        forward_kernel[(triton.cdiv(out.numel(), BLOCK),)](gate, up, out, out.numel(), BLOCK=BLOCK)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx, dout):
        gate, up = ctx.saved_tensors
        dgate, dup, n = torch.empty_like(gate), torch.empty_like(up), gate.numel()
        backward_kernel[(triton.cdiv(n, BLOCK),)](gate, up, dout.contiguous(), dgate, dup, n, BLOCK=BLOCK)
        return dgate, dup


class ModelNew(nn.Module):
    def __init__(self, hidden_size, intermediate_size):
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x):
        # The matrix products stay with cuBLAS, and all that lies between them is one kernel.
        return self.down_proj(SwiGlu.apply(self.gate_proj(x), self.up_proj(x)))
