import torch
import torch.nn as nn

TOKENS = 32
FEATURES = 128
EPS = 1e-5
WORKLOADS = [{"TOKENS": 32, "FEATURES": 128}, {"TOKENS": 37, "FEATURES": 200}, {"TOKENS": 64, "FEATURES": 512}]


class Model(nn.Module):
    """RMS normalisation of each row, with a learned scale."""

    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.eps) * self.weight


def get_inputs():
    return [torch.randn(TOKENS, FEATURES)]


def get_init_inputs():
    return [FEATURES, EPS]
