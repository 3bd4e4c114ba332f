"""A small model of your own, for `kernelgym capture mixer:build`."""

import torch
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, self.weight = dim, nn.Parameter(torch.ones(dim))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


def squared_relu_gate(x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, dim=-1)
    return gate.relu().square() * value


class Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = RMSNorm(dim), nn.Linear(dim, 4 * dim), nn.Linear(2 * dim, dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(squared_relu_gate(self.up(self.norm(x))))


def build(tokens: int = 4096) -> tuple[nn.Module, tuple[torch.Tensor]]:
    """Return the model and its inputs. `grader.shapes.tokens` sets the argument."""
    return nn.Sequential(*(Block(32) for _ in range(4))), (torch.randn(tokens, 32),)
