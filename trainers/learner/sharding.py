"""Loading a model under FSDP2, so that each rank reads and holds only its own shard.

transformers maps a checkpoint's files into memory, and reads nothing until a weight is used. So the weights are set
aside unread, the model is sharded without them, and each rank then copies its slices.
"""

import torch
import torch.distributed


class DeferredWeights:
    """Takes a model's weights out, and leaves placeholders: in float32 if they are trained, and else in `frozen`."""

    def __init__(self, model: torch.nn.Module, frozen: torch.dtype) -> None:
        self._model, self._sources = model, dict(model.named_parameters())
        placeholders = {
            id(weight): torch.nn.Parameter(
                torch.empty_like(weight, device="meta", dtype=torch.float32 if weight.requires_grad else frozen),
                weight.requires_grad,
            )
            for weight in self._sources.values()
        }
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, placeholders[id(weight)])

    @torch.no_grad()
    def fill(self, device: torch.device) -> None:
        """Give the model, which has been sharded meanwhile, this rank's slice of each weight."""
        rank, count = torch.distributed.get_rank(), torch.distributed.get_world_size()
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        self._model.to_empty(device=device)
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            buffer.copy_(buffers[name])
        for name, weight in self._model.named_parameters():
            for shard in self._sources.pop(name).chunk(count)[rank : rank + 1]:  # a short weight runs out of rows
                weight.to_local().copy_(shard)  # type: ignore[attr-defined]
