import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def forward_kernel(gate_ptr, up_ptr, y_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    gate = tl.load(gate_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    tl.store(y_ptr + offsets, gate * tl.sigmoid(gate) * up, mask=mask)


@triton.jit
def backward_kernel(gate_ptr, up_ptr, dy_ptr, dgate_ptr, dup_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    gate = tl.load(gate_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(dgate_ptr + offsets, dy * up * sigmoid * (1.0 + gate * (1.0 - sigmoid)), mask=mask)
    tl.store(dup_ptr + offsets, dy * gate * sigmoid, mask=mask)


def launch(kernel, x, *args):
    kernel[(triton.cdiv(x.numel(), 4096),)](x, *args, x.numel(), BLOCK=4096)


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        y = torch.empty_like(gate)
        launch(forward_kernel, gate, up, y)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        launch(backward_kernel, gate, up, dy.contiguous(), dgate, dup)
        return dgate, dup


class ModelNew(nn.Module):
    def forward(self, gate, up):
        return SwiGlu.apply(gate.contiguous(), up.contiguous())
