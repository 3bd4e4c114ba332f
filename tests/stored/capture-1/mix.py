# mix in Net, at blocks.0
from __future__ import annotations

import torch
from torch import nn


def mix(x, table, scale=0.5):
    return (x * table + x.flip(-1)) * scale, None


class Model(nn.Module):
    def forward(self, x, table):
        return mix(x, table)


def get_inputs():
    x = torch.empty((3, 8, 32)).normal_(-0.0167, 1.02).clamp_(-5.18, 3.66).permute(1, 0, 2)
    table = torch.empty((32,)).normal_(0.5, 0.298).clamp_(0, 1)
    return [x, table]


def get_init_inputs():
    return []
