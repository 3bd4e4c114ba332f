# Norm in Net, at blocks.0.norm
from __future__ import annotations

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((dim,)))
        self.eps = 1e-05
        self.weight.data.normal_(0.993, 0.285).clamp_(0.522, 1.48)

    def forward(self, x):
        # The mean of the squares.
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


dim = 32


def get_inputs():
    x = torch.empty((3, 8, dim)).normal_(-0.0362, 1.03).clamp_(-4.59, 3.42)
    return [x]


def get_init_inputs():
    return [dim]
