# Mlp in Net, at blocks.0.mlp
from __future__ import annotations

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.up = nn.Linear(in_features=in_features, out_features=out_features)
        self.down = nn.Linear(in_features=out_features, out_features=in_features)
        self.up.weight.data.normal_(0.000176, 0.102).clamp_(-0.177, 0.177)
        self.up.bias.data.normal_(0.00227, 0.107).clamp_(-0.176, 0.177)
        self.down.weight.data.normal_(-0.000461, 0.0714).clamp_(-0.125, 0.125)
        self.down.bias.data.normal_(-0.0167, 0.0733).clamp_(-0.122, 0.121)

    def forward(self, x):
        return self.down(self.up(x).tanh())


in_features = 32
out_features = 64


def get_inputs():
    x = torch.empty((3, 8, in_features)).normal_(-0.0175, 0.596).clamp_(-2.47, 1.89)
    return [x]


def get_init_inputs():
    return [in_features, out_features]
