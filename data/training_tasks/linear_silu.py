import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 32
IN_FEATURES = 64
OUT_FEATURES = 64
WORKLOADS = [
    {"TOKENS": 32, "IN_FEATURES": 64, "OUT_FEATURES": 64},
    {"TOKENS": 77, "IN_FEATURES": 72, "OUT_FEATURES": 90},
    {"TOKENS": 64, "IN_FEATURES": 64, "OUT_FEATURES": 128},
]


class Model(nn.Module):
    """A linear layer, then SiLU."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return F.silu(self.linear(x))


def get_inputs():
    return [torch.randn(TOKENS, IN_FEATURES)]


def get_init_inputs():
    return [IN_FEATURES, OUT_FEATURES]
