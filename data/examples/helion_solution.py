import helion
import helion.language as hl
import torch
import torch.nn as nn


@helion.kernel(config=helion.Config(block_sizes=[1024], num_warps=4))
def add_relu(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(a)
    for tile in hl.tile(a.size(0)):
        out[tile] = torch.clamp(a[tile] + b[tile], min=0.0)
    return out


class ModelNew(nn.Module):
    def forward(self, a, b):
        return add_relu(a.reshape(-1), b.reshape(-1)).view(a.shape)
