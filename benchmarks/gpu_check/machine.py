"""The `machine` part: record the card, the driver and the versions, and check that the card computes a small sum.

The tests' stand-in driver runs no kernels and so fails the sum. Its report can thus never be mistaken for a GPU's.
"""

import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from benchmarks.gpu_check.parts import Check, Settings

PACKAGES = ("torch", "triton", "transformers", "accelerate", "trl")


def run(settings: Settings) -> Iterator[Check]:
    versions = {"python": platform.python_version(), **{name: _version(name) for name in PACKAGES}}
    yield Check("versions", True, ", ".join(f"{name} {number}" for name, number in versions.items()), versions)
    if settings.switches:
        yield Check("switches", None, ", ".join(settings.switches), {"switches": settings.switches})
    if settings.short:
        yield Check("card", None, "None is used", {"card": None, "driver": None})
    elif not torch.cuda.is_available():
        yield Check("card", False, "PyTorch sees no GPU", {"gpus": 0})
    else:
        card, driver, cuda = torch.cuda.get_device_properties(0), _driver(), torch.version.cuda
        memory = round(card.total_memory / 2**30)
        figures = {"card": card.name, "memory_gib": memory, "driver": driver, "cuda": cuda}
        yield Check("card", None, f"{card.name} with {memory} GiB, driver {driver}, CUDA {cuda}", figures)
        values = torch.randint(1000, (4096,))
        computes = torch.equal((values.cuda() * 3 + 1).cpu(), values * 3 + 1)
        found = "It agrees with the CPU" if computes else "It disagrees with the CPU, so this is no working GPU"
        yield Check("arithmetic", computes, found, {"computes": computes})


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()[0]
    return "unknown"
