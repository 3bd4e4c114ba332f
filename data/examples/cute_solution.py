import cutlass.cute as cute
import torch
import torch.nn as nn
from cutlass.cute.runtime import from_dlpack

THREADS = 256


@cute.kernel
def add_relu_kernel(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    at = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    if at < cute.size(out):
        total = a[at] + b[at]
        out[at] = total if total > 0 else out.element_type(0.0)


@cute.jit
def add_relu(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    add_relu_kernel(a, b, out).launch(grid=(cute.ceil_div(cute.size(out), THREADS), 1, 1), block=(THREADS, 1, 1))


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.compiled = {}

    def forward(self, a, b):
        out = torch.empty(a.shape, dtype=a.dtype, device=a.device)
        tensors = [from_dlpack(x.detach().contiguous().view(-1)) for x in (a, b, out)]
        key = a.numel(), a.dtype
        if key not in self.compiled:
            self.compiled[key] = cute.compile(add_relu, *tensors)
        self.compiled[key](*tensors)
        return out
