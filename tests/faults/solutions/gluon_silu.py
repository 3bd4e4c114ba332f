import torch, triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def k(x, y, n, B: gl.constexpr):
    L: gl.constexpr = gl.BlockedLayout([2], [32], [4], [0])
    o = gl.program_id(0) * B + gl.arange(0, B, layout=L)
    v = gl.load(x + o, mask=o < n)
    gl.store(y + o, v / (1 + gl.exp(-v)), mask=o < n)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        k[(triton.cdiv(x.numel(), 256),)](x, y, x.numel(), 256)
        return y
