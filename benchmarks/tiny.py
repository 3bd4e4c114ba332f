"""A tiny task, and any number of distinct solutions to it."""

from kernelgym import Task

TASK = Task(
    "swish",
    """\
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)

def get_inputs():
    return [torch.randn(20, 50)]

def get_init_inputs():
    return []
""",
)


def solution(number: int, value: str = "x * tl.sigmoid(x)", after: str = "pass") -> str:
    """Each `number` gives the compiler another kernel. `after` is one line that follows the launch."""
    return f"""\
import ctypes, os, time
import numpy, torch, triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
    tl.store(out_ptr + i, {value} + {number}e-20, mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        {after}
        return out
"""
