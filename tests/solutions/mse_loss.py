import torch
import torch.nn as nn
import triton
import triton.language as tl


@triton.jit
def mse_loss_kernel(prediction_ptr, target_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    prediction = tl.load(prediction_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    target = tl.load(target_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    error = prediction - target
    tl.atomic_add(out_ptr, tl.sum(error * error, axis=0) / n)


class ModelNew(nn.Module):
    def forward(self, prediction, target):
        prediction, target = prediction.contiguous(), target.contiguous()
        out = torch.zeros((), device=prediction.device, dtype=torch.float32)
        n = prediction.numel()
        mse_loss_kernel[(triton.cdiv(n, 2048),)](prediction, target, out, n, BLOCK=2048)
        return out.to(prediction.dtype)
