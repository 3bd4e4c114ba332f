import torch
import torch.nn as nn

HEADS = 4
LENGTH = 16
HEAD_SIZE = 32
WORKLOADS = [{"LENGTH": 16, "HEAD_SIZE": 32}, {"LENGTH": 37, "HEAD_SIZE": 40}, {"LENGTH": 64, "HEAD_SIZE": 64}]


class Model(nn.Module):
    """Rotates each pair of features, half a head apart, by its position's angle. The tables get no gradient."""

    def forward(self, x, cos, sin):
        first, second = x.chunk(2, dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def get_inputs():
    angles = torch.outer(torch.arange(LENGTH), 10000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
    return [torch.randn(HEADS, LENGTH, HEAD_SIZE, requires_grad=True), angles.cos(), angles.sin()]


def get_init_inputs():
    return []
