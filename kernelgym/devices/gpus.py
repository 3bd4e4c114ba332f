"""GPU specifications."""

from dataclasses import dataclass
from functools import cache

import yaml

from kernelgym.errors import UserError, suggest
from kernelgym.files import DATA


@dataclass(frozen=True)
class Gpu:
    """The specification of one model of GPU."""

    name: str
    source: str
    match: str
    arch: int
    multiprocessors: int
    threads_per_multiprocessor: int
    clock_ghz: float
    shared_memory_kb: int  # the most that one program may use
    l2_mb: float
    memory_gb: float
    bandwidth_gb_s: float
    fp32_tflops: float
    tf32_tflops: float


@cache
def known_gpus() -> dict[str, Gpu]:
    specs = yaml.safe_load((DATA / "gpus.yaml").read_text())
    return {name: Gpu(name=name, **spec) for name, spec in specs.items()}


def gpu_spec(name: str) -> Gpu:
    if name.lower() not in known_gpus():
        raise UserError(f"there is no specification for the GPU '{name}'. {suggest(name, known_gpus())}")
    return known_gpus()[name.lower()]
