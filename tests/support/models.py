"""Small models for the tests of `capture` and `apply`, and folders whose kernels are stand-ins in plain PyTorch.

`tests/stored/capture-1` holds hashes of the text of `Norm`, `Mlp`, `mix` and `Block`, so those must not be edited.
"""

import torch
from torch import nn

from kernelgym.capture.folder import Proof, as_json, digest_of, kernel_file, read_capture
from kernelgym.capture.pipeline import Capturer, write_folder
from kernelgym.config import GradingConfig, load_config

REGISTRY = {"gate": torch.sigmoid}


class Norm(nn.Module):
    def __init__(self, dim, eps=1e-5):
        super().__init__()
        self.dim, self.eps, self.weight = dim, eps, nn.Parameter(torch.rand(dim) + 0.5)

    def forward(self, x):
        # The mean of the squares.
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Mlp(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.up, self.down = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def mix(x, table, scale=0.5):
    return (x * table + x.flip(-1)) * scale, None


class Block(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.norm, self.mlp = Norm(dim, eps), Mlp(dim)

    def forward(self, x, table):
        mixed, _ = mix(self.norm(x).transpose(0, 1), table)
        return x + self.mlp(mixed.transpose(0, 1).contiguous())


class Net(nn.Module):
    def __init__(self, dim=32, eps=1e-5):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dim, eps) for _ in range(2))
        self.register_buffer("table", torch.linspace(0, 1, dim))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, self.table)
        return x


def net(batch=3, length=8):
    return Net(), torch.randn(batch, length, 32)


class Registered(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(32, 32)

    def forward(self, x):
        return REGISTRY["gate"](self.inner(x))


class Counting(nn.Module):
    def forward(self, x):
        self.last = x.sin()
        return self.last.cos()


def awkward():
    layers = Registered(), Counting(), nn.ReLU(inplace=True), Norm(32), nn.TransformerEncoderLayer(32, 2, 64), Mlp(32)
    return nn.Sequential(*layers), (torch.randn(5, 3, 32),)


LOUDNESS = 0.1


def louder(x):
    return x + LOUDNESS * torch.randn_like(x)


class Noise(nn.Module):
    def forward(self, x):
        return louder(x) if self.training else x


class Moody(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.noise, self.mask = nn.Linear(32, 32), Noise(), nn.Buffer(torch.ones(32, 32).tril().bool())

    def forward(self, x):
        return self.noise(self.inner(x)) * self.mask


def moody():
    return nn.Sequential(Moody(), Moody()), torch.randn(32, 32)


class Swish(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


def gated():
    return nn.Sequential(Swish(), Swish()), torch.randn(20, 50)


def captured(folder, model="tests.support.models:net", *overrides, meta=False):
    config = load_config(GradingConfig, overrides=["grader.device=sim", *overrides])
    capture, tasks = Capturer(str(model), config, meta).capture(min_share=0.005)
    write_folder(capture, tasks, folder)
    return capture


def put_kernel(folder, name, text=None, backward=True):
    """Give a part a kernel that runs on the CPU, with a proof that no grader made. By default it is the task's code."""
    part = next(part for part in read_capture(folder).parts if part.name == name)
    text = text or (folder / f"{name}.py").read_text().replace("class Model(", "class ModelNew(")
    (file := kernel_file(folder, part)).parent.mkdir(exist_ok=True)
    file.write_text(text)
    facts = {"backend": "cpp", "device": "cpu", "gpu": "cpu", "speedup": 2.0, "timing_source": "measured"}
    file.with_suffix(".json").write_text(
        as_json(Proof(text=digest_of(text), part=part.digest, backward=backward, **facts))
    )
