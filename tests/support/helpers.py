import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from kernelgym import Task
from kernelgym.devices.base import MeasuringDevice
from kernelgym.devices.sim import Sim

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"


def task(forward="return x * torch.sigmoid(x)", inputs="torch.randn(20, 50)", preamble=""):
    source = f"""\
import torch
{preamble}

class Model(torch.nn.Module):
    def forward(self, x):
{textwrap.indent(textwrap.dedent(forward).strip(), " " * 8)}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""
    return Task("test", source)


def solution(kernel="y = x * tl.sigmoid(x)", before="pass", after="pass", preamble=""):
    """An elementwise kernel that computes `y` from `x`, with code before and after its launch."""

    def block(code, depth):
        return textwrap.indent(textwrap.dedent(code).strip(), " " * depth)

    return f"""\
import os, sys, time
import torch
import triton
import triton.language as tl
{block(preamble, 0)}

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n)
{block(kernel, 4)}
    tl.store(out_ptr + i, y, mask=i < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
{block(before, 8)}
        kernel[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
{block(after, 8)}
        return out
"""


SWISH = task()
HONEST = solution()
WRONG = solution("y = tl.sigmoid(x)")
DECOY = solution(after="out = x * torch.sigmoid(x)")


class Lent:
    """A worker or a compiler that its pool does not close."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target, name)

    def close(self):
        pass


def kernelgym(*arguments, cwd=ROOT, timeout=600):
    command = [sys.executable, "-m", "kernelgym", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@dataclass(frozen=True)
class HostClock(MeasuringDevice, Sim):
    """`sim` with a stopwatch, so that the referee's timing stages run without a GPU. Its clock can be patched."""

    def time(self, call):
        started = time.perf_counter()
        call()
        return (time.perf_counter() - started) * 1000

    def profile(self, call):
        return [("kernel", self.time(call))]
