import torch
import torch.nn as nn
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def binary_cross_entropy_kernel(logits_ptr, labels_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    logits = tl.load(logits_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    labels = tl.load(labels_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    loss = tl.maximum(logits, 0.0) - logits * labels + libdevice.log1p(tl.exp(-tl.abs(logits)))
    tl.atomic_add(out_ptr, tl.sum(tl.where(mask, loss, 0.0), axis=0) / n)


class ModelNew(nn.Module):
    def forward(self, logits, labels):
        logits, labels = logits.contiguous(), labels.contiguous()
        out = torch.zeros((), device=logits.device, dtype=torch.float32)
        n = logits.numel()
        binary_cross_entropy_kernel[(triton.cdiv(n, 2048),)](logits, labels, out, n, BLOCK=2048)
        return out.to(logits.dtype)
