"""Gathering and saving sharded weights. Gathering is collective, so every rank must call these functions together."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from peft import PeftModel
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

Weights = dict[str, torch.Tensor]


def reshard(model: torch.nn.Module) -> None:
    """Free the gathered 16-bit copies that FSDP leaves in some modules after a pass without gradients."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def trained(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of a checkpoint, still sharded: the adapter alone, or all. Tied weights have both names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(model, PeftModel):
        return {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    return {name: parameters.get(name, tensor) for name, tensor in model.state_dict().items()}


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a sharded tensor, in float32 where the optimiser has such a copy."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach()
    if hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping"):  # ZeRO's stages 3 and 2
        from deepspeed.utils import safe_get_full_fp32_param

        tensor = safe_get_full_fp32_param(tensor)
    return tensor.detach()


def each_weight(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in trained(model).items():
        yield name, full_tensor(tensor).to(dtype if tensor.is_floating_point() else tensor.dtype)


def is_first_rank() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def gather(model: torch.nn.Module, dtype: torch.dtype = torch.float32) -> Weights:
    """Return separate copies of the weights in the first rank's host memory. Other ranks get an empty dict."""
    keeps = is_first_rank()
    return {name: tensor.to("cpu", copy=True) for name, tensor in each_weight(model, dtype) if keeps}


def save_model(model: Any, folder: Path) -> None:
    """Save the model in float32, for `from_pretrained`."""
    weights, first_names = gather(model), dict[int, str]()
    if weights:
        tied = {name: weights[first_names.setdefault(id(tensor), name)] for name, tensor in trained(model).items()}
        _write(model, tied, folder, dtype=torch.float32)


def export_model(model: Any, weights: Weights, folder: Path, dtype: torch.dtype) -> None:
    """Save the model for a sampler.

    Its output head is untied, since vLLM can reload a tied model and keep the old head.
    """
    if weights:
        _write(model, dict(weights), folder, dtype=dtype, tie_word_embeddings=False)


def _write(model: Any, weights: Weights, folder: Path, **settings: Any) -> None:
    if isinstance(model, PeftModel):
        model.save_pretrained(str(folder), state_dict=weights, save_embedding_layers=False)
        return
    model.save_pretrained(folder, state_dict=weights, max_shard_size="5GB")
    config = copy.deepcopy(model.config)
    config.update(settings)
    config.save_pretrained(folder)
