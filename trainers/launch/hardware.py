"""Fitting the GPU plan to a machine's cards, and checking that the model fits in their memory."""

import logging
import math
from dataclasses import dataclass, replace

import torch

from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.select import local_gpus
from trainers.config import Config, changed
from trainers.launch.memory import CONTEXT_GB, GB, Memory, ModelShape, estimate, model_shape
from trainers.launch.placement import VLLM_MOST, GpuPlan, divide_cluster, divide_gpus, require_vllm

log = logging.getLogger(__name__)
GRADER_GB = 3.0  # between jobs: a context, and the weights of the tasks that it has prepared
SLACK_GB = 2
VLLM_UNKNOWN = 0.3  # beside a model whose size is not known
SHARED_GRADER = (
    "Kernels are graded on a GPU that also holds the trainer. They take turns, so timings hold, but a kernel that "
    "finds too little memory left is scored as a failure."
)


@dataclass(frozen=True)
class Layout:
    """A GPU plan on one kind of card, with its memory estimate and the reasons why it may not fit."""

    gpus: GpuPlan
    card: str
    card_gb: float
    shape: ModelShape | None
    memory: Memory | None
    problems: list[str]


def lay_out(config: Config, count: int) -> Layout:
    """Plan for `count` GPUs. They are this machine's if it has that many, and otherwise like `grader.gpu`."""
    gpus = divide_cluster(config, on_gpu=bool(count)) if config.cluster else divide_gpus(config, count)
    if 0 < count <= local_gpus() and not config.cluster:
        properties = torch.cuda.get_device_properties(gpus.train[0])
        return _fit(config, gpus, properties.name, properties.total_memory / GB)
    spec = gpu_spec(config.grader.gpu)
    return _fit(config, gpus, spec.name, spec.memory_gb)


def _lay_out_cluster(config: Config) -> Layout:
    """Join the cluster, and plan for its smallest card."""
    from trainers.cluster.joining import join_cluster

    on_gpu, card = join_cluster(config)
    if not card:
        return lay_out(config, on_gpu)
    return _fit(config, divide_cluster(config, on_gpu), card.name, card.memory_gb)


def _fit(config: Config, gpus: GpuPlan, card: str, card_gb: float) -> Layout:
    shape = model_shape(config.policy.model)
    memory = estimate(shape, config, gpus.processes, len(gpus.serve[0]) if gpus.serve else 1) if shape else None
    taken = (GRADER_GB + config.grader.reuse_gb) * gpus.sampler_shares_with_grader
    if memory and not set(gpus.sample).isdisjoint(gpus.train):
        taken += memory.resident + memory.probe
    taken += memory.receiving if memory and gpus.sync == "nccl" else 0
    share = min(VLLM_MOST if memory else VLLM_UNKNOWN, math.floor(100 * (1 - (taken + SLACK_GB) / card_gb)) / 100)
    if gpus.vllm_shares:
        gpus = replace(gpus, vllm_memory=max(share, 0.05))
    elif memory and gpus.sync == "nccl":
        gpus = replace(gpus, vllm_alone=max(share, 0.05))
    problems = _problems(config, gpus, memory, card_gb, share * card_gb) if memory and gpus.train else []
    if shape and gpus.serve and shape.heads % len(gpus.serve[0]):
        problems.append(
            f"vLLM cannot split {shape.heads} attention heads over {len(gpus.serve[0])} GPUs. "
            "Change policy.vllm.tensor_parallel."
        )
    return Layout(gpus, card, card_gb, shape, memory, problems)


def plan_gpus(config: Config, serves: bool = True) -> GpuPlan:
    """Return the GPU plan of a real run. A plan that seems not to fit only gets a warning, since estimates err.

    `serves` is false for a cold start alone, which samples nothing.
    """
    if not serves:
        config = changed(config, "policy", engine="transformers", batch_size=1)
        config = changed(changed(config, "train", overlap=False), "pool", gpus=None)
    if not (config.cluster or local_gpus()):
        return divide_gpus(config, 0)
    layout = _lay_out_cluster(config) if config.cluster else lay_out(config, local_gpus())
    if layout.gpus.nodes and layout.gpus.train and serves:
        require_vllm(config)
    shares = serves and not set(layout.gpus.grade).isdisjoint(layout.gpus.train)
    for warning in [SHARED_GRADER] * shares + layout.problems:
        log.warning(warning)
    return layout.gpus


def _problems(config: Config, gpus: GpuPlan, memory: Memory, card_gb: float, sampler_gb: float) -> list[str]:
    problems, policy = [], config.policy
    if memory.update + CONTEXT_GB * gpus.vllm_shares > card_gb:
        remedies = {
            "policy.precision=bf16": policy.precision == "fp32",
            "policy.gradient_checkpointing=true": not policy.gradient_checkpointing,
            "train.parallel=fsdp": config.train.parallel in ("ddp", "zero2"),
            "sft.batch_size=1": config.sft.data and config.sft.batch_size > 1,
            "policy.lora.rank=32": not policy.lora.rank,
            "more train.processes" if gpus.nodes else "more train.gpus": True,
            "a lower policy.max_context_tokens": True,
        }
        problems.append(
            f"An update needs an estimated {memory.update:.0f} GB on each training GPU, and they have {card_gb:.0f}. "
            f"Try {', '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )
    if gpus.sample and memory.sampler > sampler_gb:
        remedy = (
            "a higher policy.vllm.tensor_parallel" if gpus.serve else "policy.engine=vllm, a lower policy.batch_size"
        )
        if gpus.vllm_shares and not config.train.offload_optimiser and config.train.parallel in ("ddp", "fsdp"):
            remedy += ", train.offload_optimiser=true"
        problems.append(
            f"Sampling needs an estimated {memory.sampler:.0f} GB on each of its GPUs, and {max(sampler_gb, 0):.0f} "
            f"are left for it. Try {remedy}, or GPUs of its own."
        )
    return problems
