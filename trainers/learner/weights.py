"""Gathering and saving sharded weights. Gathering is collective, so every rank must call these functions together."""

import copy
import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed
from peft import PeftModel
from safetensors.torch import save_file
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from trainers.hf import as_stored

Weights = dict[str, torch.Tensor]
FILE_BYTES = 2 * 2**30  # the most that a rank holds for a save, unless one layer is larger
_LAYER = re.compile(r".*?\.\d+\.|.*")  # a name up to its first index, or else all of it


def reshard(model: torch.nn.Module) -> None:
    """Free the gathered 16-bit copies that FSDP leaves in some modules after a pass without gradients."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a sharded tensor, in float32 where the optimiser has such a copy."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor().detach()
    if hasattr(tensor, "ds_id") or hasattr(tensor, "_hp_mapping"):  # ZeRO's stages 3 and 2
        from deepspeed.utils import safe_get_full_fp32_param

        tensor = safe_get_full_fp32_param(tensor)
    return tensor.detach()


def each_layer(model: Any, dtype: torch.dtype, untied: bool = True, shapes_only: bool = False) -> Iterator[Weights]:
    """Gather a whole model one layer at a time, under the names that its files and vLLM use.

    `untied` gives a tied weight under both its names. `shapes_only` gives empty tensors, and is no collective.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    repeats = () if untied else parameters.keys() - dict(model.named_parameters()).keys()
    tensors = {name: parameters.get(name, own) for name, own in model.state_dict().items() if name not in repeats}
    for _, names in groupby(tensors, lambda name: _LAYER.findall(name)[0]):
        layer = {}
        for name in names:
            tensor, kind = tensors[name], dtype if tensors[name].is_floating_point() else tensors[name].dtype
            shape = getattr(tensor, "ds_shape", tensor.shape)
            layer[name] = torch.empty(shape, dtype=kind, device="meta") if shapes_only else full_tensor(tensor).to(kind)
        yield as_stored(model, layer)


def rank_and_count() -> tuple[int, int]:
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def save_model(model: Any, folder: Path, dtype: torch.dtype = torch.float32, untied: bool = False) -> None:
    """Save the model, or its adapter alone, for `from_pretrained`.

    A sampler's copy is `untied`, since vLLM can reload a tied model and keep the old output head.
    """
    is_first = rank_and_count()[0] == 0
    if isinstance(model, PeftModel):
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        adapter = {name: full_tensor(weight).to("cpu", dtype, copy=True) for name, weight in trained.items()}
        if is_first:
            model.save_pretrained(str(folder), state_dict=adapter, save_embedding_layers=False)
        return
    folder.mkdir(parents=True, exist_ok=True)
    index = _write_weights(model, folder, dtype, untied)
    if is_first:
        if len(set(index["weight_map"].values())) > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
        config = copy.deepcopy(model.config)
        config.update({"dtype": dtype, "architectures": [type(model).__name__.removeprefix("FSDP")]})
        config.update({"tie_word_embeddings": False} if untied else {})
        config.save_pretrained(folder)
        model.generation_config.save_pretrained(folder)


def _write_weights(model: Any, folder: Path, dtype: torch.dtype, untied: bool) -> dict[str, Any]:
    """Write the weights' files, and return their index. The ranks each gather a file, and then all write at once."""
    numbers, sizes = list[int](), [0]  # each layer's file, and each file's bytes
    for layer in each_layer(model, dtype, untied, shapes_only=True):
        size = sum(tensor.nbytes for tensor in layer.values())
        sizes += [0] * (sizes[-1] > 0 and sizes[-1] + size > FILE_BYTES)
        sizes[-1] += size
        numbers.append(len(sizes) - 1)
    files = [f"model{f'-{n:05}-of-{len(sizes):05}' * (len(sizes) > 1)}.safetensors" for n in range(1, len(sizes) + 1)]
    (rank, count), layers, weight_map = rank_and_count(), each_layer(model, dtype, untied), dict[str, str]()
    for turn, of_turn in groupby(numbers, lambda number: number // count):
        own: Weights = {}
        for number, layer in zip(of_turn, layers, strict=False):
            weight_map |= dict.fromkeys(layer, files[number])
            if number % count == rank:
                own |= {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in layer.items()}
        if own:
            save_file(own, folder / files[turn * count + rank], {"format": "pt"})
    return {"metadata": {"total_size": sum(sizes)}, "weight_map": weight_map}
