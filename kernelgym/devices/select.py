"""Chooses and opens the device that a config asks for."""

import logging
from functools import cache

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.cpu import Cpu, this_core
from kernelgym.devices.cuda import Cuda, describe, visible_id
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import UserError

log = logging.getLogger(__name__)


def local_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve_device(config: GraderConfig, gpus: int) -> GraderConfig:
    """Replace `device=auto` by a real device, given how many GPUs there are."""
    if config.device == "cuda" and not gpus:
        raise UserError("grader.device is 'cuda', but there is no GPU to use. grader.device=sim needs none.")
    if gpus and config.may_use_gpu and torch.version.hip:
        raise UserError(
            "This PyTorch is built for ROCm, and the 'cuda' device grades only on NVIDIA's GPUs. "
            "To simulate one of AMD's, set grader.device=sim, with grader.gpu=mi300x or mi350x."
        )
    if config.device != "auto":
        return config
    if "cpu" in config.backend_spec.devices:
        return config.model_copy(update={"device": "cpu"})
    if not gpus:
        _announce_sim(config.gpu)
    return config.model_copy(update={"device": "cuda" if gpus else "sim"})


def open_device(config: GraderConfig, index: int = 0) -> Device:
    if "cpu" in config.backend_spec.devices:
        return Cpu(this_core())
    gpu = gpu_spec(config.gpu)
    if config.device == "sim" or resolve_device(config, local_gpus()).device == "sim":
        return Sim(gpu)
    if not 0 <= index < local_gpus():
        raise UserError(f"There is no GPU {index}: {local_gpus()} are visible.")
    gpu = describe(torch.cuda.get_device_properties(index), gpu)
    return Cuda(gpu, index, config.transport == "device", config.protocol == "kernelbench", visible_id(index))


@cache
def _announce_sim(gpu: str) -> None:
    log.warning("No GPU found, so grading on the 'sim' device: times are estimates for %s, not measurements.", gpu)
