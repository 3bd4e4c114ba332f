import torch
import torch.nn as nn
import torch.nn.functional as F

BATCH = 1
HEADS = 2
LENGTH = 32
HEAD_SIZE = 16
WORKLOADS = [{"LENGTH": 32, "HEAD_SIZE": 16}, {"LENGTH": 45, "HEAD_SIZE": 20}, {"LENGTH": 64, "HEAD_SIZE": 32}]


class Model(nn.Module):
    """Self-attention in which no position sees a later one."""

    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def get_inputs():
    return [torch.randn(BATCH, HEADS, LENGTH, HEAD_SIZE) for _ in range(3)]


def get_init_inputs():
    return []
