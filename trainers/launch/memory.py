"""Estimates of GPU memory, from a model's shape. None has been compared with a GPU."""

from dataclasses import dataclass

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from kernelgym.files import DATA
from trainers.config import TINY, Config
from trainers.model_files import base_of
from trainers.sft.tiny import SHAPE

GB = 2**30
CONTEXT_GB = 3  # for each process: CUDA, libraries' workspaces and fragmentation


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide its memory and time."""

    parameters: int
    adapted: int  # the inputs and outputs of all linear layers: an adapter has its rank times as many parameters
    head: int
    layers: int
    heads: int
    hidden: int
    intermediate: int
    cached: int  # keys and values of one token in one layer


@dataclass(frozen=True)
class Memory:
    """Estimated gigabytes on one GPU."""

    resident: float  # what the trainer holds between updates
    probe: float  # what it briefly needs besides, to check a sampler or to save
    update: float  # the trainer's peak
    checkpoint: float  # on disk, without the optimiser's state, which is twice as much
    receiving: float  # what a server needs besides, to take a broadcast: its buffer, and the weight that it loads
    sampler: float  # the least: weights, and a cache for one longest episode, or one batch under transformers


def model_shape(name: str) -> ModelShape | None:
    """Return a model's shape without loading its weights, or None if its config cannot be read."""
    listed = {TINY: SHAPE | {"model_type": "llama"}} | yaml.safe_load((DATA / "models.yaml").read_text())
    try:
        config = AutoConfig.for_model(**listed[name]) if name in listed else AutoConfig.from_pretrained(base_of(name))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
    except (OSError, ValueError):
        return None
    text, head = config.get_text_config(), model.get_output_embeddings()
    heads = getattr(text, "num_attention_heads", 1)
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    linear = [m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head]
    return ModelShape(
        parameters=model.num_parameters(),
        adapted=sum(layer.in_features + layer.out_features for layer in linear),
        head=head.weight.numel(),
        layers=text.num_hidden_layers,
        heads=heads,
        hidden=text.hidden_size,
        intermediate=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
        cached=2 * width * (getattr(text, "num_key_value_heads", None) or heads),
    )


def estimate(shape: ModelShape, config: Config, ranks: int, tensor_parallel: int = 1) -> Memory:
    policy, parallel = config.policy, config.train.parallel
    size = 4 if policy.precision == "fp32" else 2  # bytes in the type that is computed with
    trained = shape.adapted * policy.lora.rank if policy.lora.rank else shape.parameters
    state_shards, weight_shards = 1 if parallel == "ddp" else ranks, ranks if parallel in ("fsdp", "zero3") else 1
    keeps_copy = bool(policy.lora.rank) or parallel.startswith("zero")  # a frozen base, or DeepSpeed's working weights
    resident = 12 * trained / state_shards + keeps_copy * size * shape.parameters / weight_shards  # with AdamW's two
    gradient = 4 * trained / state_shards
    keeps_gradient = parallel == "zero3" or (parallel == "ddp" and ranks > 1)  # in buffers that are never freed
    resident += keeps_gradient * gradient
    shards_reference = bool(config.algorithm.kl) and parallel == "fsdp"  # any other waits on the host
    resident += shards_reference * size * shape.parameters / ranks
    offloaded = config.train.offload_optimiser * 8 * trained / state_shards

    rows = config.sft.batch_size if config.sft.data else 1
    tokens = max(config.micro_batch_tokens, rows * policy.max_context_tokens)
    layer = size * (12 * shape.hidden + 4 * shape.intermediate)
    per_token = shape.layers * 4 * shape.hidden + layer if policy.gradient_checkpointing else shape.layers * layer
    casts = 2 * trained * (parallel == "ddp" and size == 2)
    gathered = (shape.head + shape.parameters / shape.layers) * (4 + size)  # the head and a layer, and their gradients
    backward = (not keeps_gradient) * gradient + casts + gathered + tokens * per_token
    reference = size * shape.parameters + tokens * layer if config.algorithm.kl and not shards_reference else 0

    sequences = policy.batch_size if policy.engine == "transformers" else 1
    cache = sequences * policy.max_context_tokens * shape.layers * shape.cached
    own_weights = policy.engine == "vllm" or ranks > 1 or config.train.overlap
    sampler = size * (own_weights * shape.parameters + cache) / tensor_parallel
    return Memory(
        resident=CONTEXT_GB + (resident - offloaded) / GB,
        probe=(gathered if weight_shards > 1 else size * shape.head) / GB,
        update=CONTEXT_GB + (resident + max(backward, reference)) / GB,
        checkpoint=4 * trained / GB,
        receiving=1 + size * (2 * shape.head + shape.parameters / shape.layers) / GB,
        sampler=CONTEXT_GB + sampler / GB,
    )
