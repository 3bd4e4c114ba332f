import torch
import torch.nn as nn
import torch.nn.functional as F

TOKENS = 32
FEATURES = 128
WORKLOADS = [{"TOKENS": 32, "FEATURES": 128}, {"TOKENS": 37, "FEATURES": 200}, {"TOKENS": 64, "FEATURES": 384}]


class Model(nn.Module):
    """The gate of a SwiGLU feed-forward layer."""

    def forward(self, gate, up):
        return F.silu(gate) * up


def get_inputs():
    return [torch.randn(TOKENS, FEATURES), torch.randn(TOKENS, FEATURES)]


def get_init_inputs():
    return []
