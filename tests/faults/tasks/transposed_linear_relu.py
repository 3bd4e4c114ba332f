import torch
import torch.nn as nn
import torch.nn.functional as F


class Model(nn.Module):
    def __init__(self, k, n):
        super().__init__()
        self.linear = nn.Linear(k, n)

    def forward(self, x):
        return torch.relu(self.linear(x.t()))


def get_inputs():
    return [torch.rand(512, 128)]


def get_init_inputs():
    return [512, 256]
