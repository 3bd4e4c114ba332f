import tilelang
import tilelang.language as T
import torch.nn as nn


@tilelang.jit(out_idx=[2])
def add_relu(n, dtype, block=1024):
    @T.prim_func
    def main(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), out: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=128) as program:
            for i in T.Parallel(block):
                at = program * block + i
                if at < n:
                    out[at] = T.max(a[at] + b[at], 0.0)

    return main


class ModelNew(nn.Module):
    def forward(self, a, b):
        kernel = add_relu(a.numel(), str(a.dtype).removeprefix("torch."))
        return kernel(a.contiguous().view(-1), b.contiguous().view(-1)).view(a.shape)
