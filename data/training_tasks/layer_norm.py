import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 32
FEATURES = 128
EPS = 1e-5
WORKLOADS = [{"TOKENS": 32, "FEATURES": 128}, {"TOKENS": 37, "FEATURES": 200}, {"TOKENS": 64, "FEATURES": 512}]


class Model(nn.Module):
    """Layer normalisation of each row, with a learned scale and shift."""

    def __init__(self, features, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.eps = eps

    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)


def get_inputs():
    return [torch.randn(TOKENS, FEATURES)]


def get_init_inputs():
    return [FEATURES, EPS]
