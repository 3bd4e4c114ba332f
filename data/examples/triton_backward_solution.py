import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def forward_kernel(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    a = tl.load(a_ptr + offsets, mask=mask)
    b = tl.load(b_ptr + offsets, mask=mask)
    tl.store(out_ptr + offsets, tl.maximum(a + b, 0.0), mask=mask)


@triton.jit
def backward_kernel(out_ptr, grad_out_ptr, grad_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    out = tl.load(out_ptr + offsets, mask=mask)
    grad_out = tl.load(grad_out_ptr + offsets, mask=mask)
    tl.store(grad_ptr + offsets, tl.where(out > 0, grad_out, 0.0), mask=mask)


class AddRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        forward_kernel[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), BLOCK=1024)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad_out):
        (out,) = ctx.saved_tensors
        grad = torch.empty_like(out)
        backward_kernel[(triton.cdiv(out.numel(), 1024),)](out, grad_out.contiguous(), grad, out.numel(), BLOCK=1024)
        return grad, grad  # one for each argument of forward, which includes any parameters


class ModelNew(nn.Module):
    def forward(self, a, b):
        return AddRelu.apply(a, b)
