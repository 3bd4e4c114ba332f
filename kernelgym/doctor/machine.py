"""The doctor's checks of versions, GPUs and compilers."""

import platform
import re
import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import torch

from kernelgym.backends.extension import toolchain
from kernelgym.config import GraderConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.select import local_gpus
from kernelgym.doctor.findings import Check, Finding, Result
from kernelgym.errors import InfraError

_GRADING = ("kernelgym", "torch", "triton")
_TRAINING = ("ray", "transformers", "trl", "accelerate", "vllm")
_QUERY = "name,driver_version,memory.used,memory.total,compute_mode,clocks_throttle_reasons.active"


def checks(config: GraderConfig) -> Iterator[Check]:
    yield "versions", _versions
    yield "GPUs", _gpus
    yield "C++ compiler", lambda: _compiler(toolchain.cxx(), None, needed="c++" in config.backend_spec.system_tools)
    yield "nvcc", lambda: _compiler(toolchain.nvcc(), _arch(config), needed="nvcc" in config.backend_spec.system_tools)


def _versions() -> Finding:
    def described(package: str) -> str:
        try:
            return f"{package} {version(package)}"
        except PackageNotFoundError:
            return f"no {package}"

    system = f"Python {platform.python_version()}, Linux {platform.release()} on {platform.machine()}"
    return Finding(Result.OK, ", ".join((system, *map(described, _GRADING + _TRAINING))))


def _gpus() -> Finding:
    answers, listing = toolchain.run(["nvidia-smi", f"--query-gpu={_QUERY}", "--format=csv,noheader"])
    if not local_gpus():
        if answers and listing.strip():
            remedy = "Install a CUDA build of torch that this driver supports, and check CUDA_VISIBLE_DEVICES."
            return Finding(Result.NOTE, "The driver has GPUs, but PyTorch sees none", remedy, listing)
        return Finding(Result.NOTE, "None")
    names = sorted({torch.cuda.get_device_name(index) for index in range(local_gpus())})
    found = f"{local_gpus()} of {', '.join(names)}, with CUDA {torch.version.cuda}"
    if "Exclusive" in listing:
        remedy = "The referee and a runner each need a context: ask for the default compute mode on GPUs that grade."
        return Finding(Result.NOTE, f"{found}. Some are in exclusive-process mode", remedy, listing)
    return Finding(Result.OK, found, log=listing)


def _arch(config: GraderConfig) -> int | None:
    if not local_gpus():
        return None if (gpu := gpu_spec(config.gpu)).is_amd else gpu.arch
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _compiler(program: str, arch: int | None, needed: bool) -> Finding:
    try:
        toolchain.check_compilers(arch)
    except InfraError as error:
        return Finding(Result.FAILED if needed else Result.NOTE, str(error))
    printed = toolchain.run([program, "--version"])[1]
    named = next((line for line in printed.split("\n") if re.search(r"\d+\.\d+", line)), "")
    return Finding(Result.OK, f"{shutil.which(program)}: {named}. It builds{f' for sm_{arch}' if arch else ''}")
