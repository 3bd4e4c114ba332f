import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 32
FEATURES = 128
WORKLOADS = [{"TOKENS": 32, "FEATURES": 128}, {"TOKENS": 37, "FEATURES": 200}, {"TOKENS": 64, "FEATURES": 512}]


class Model(nn.Module):
    """A learned bias, then GELU in its tanh form."""

    def __init__(self, features):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(features))

    def forward(self, x):
        return F.gelu(x + self.bias, approximate="tanh")


def get_inputs():
    return [torch.randn(TOKENS, FEATURES)]


def get_init_inputs():
    return [FEATURES]
