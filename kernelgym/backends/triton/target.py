"""Stands in for a GPU's driver: it names the compiler's target, and applies the limits of loading and launching."""

import operator
import re
from types import SimpleNamespace
from typing import Any

import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.runtime import OutOfResources, driver

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton.counter import Grid
from kernelgym.devices.gpus import Gpu

MAX_THREADS = 1024
MAX_TENSOR_MEMORY = 512  # columns, on Blackwell
MAX_CUDA_GRID = (2**31 - 1, 65535, 65535)
MAX_HIP_THREADS = 2**32 - 1  # along a grid's first axis
MAX_HIP_PROGRAMS = 65536  # along each of the others
_PTX_TYPE = re.compile(r"\w\.(b|s|u|f|bf)(8|16|32|64)(x2)?\b")  # as in `mov.b32`. AMD's instructions have no dots
_PTX_CONSTRAINTS = frozenset("cdfhlq")
_stock_inline_asm = ir.builder.create_inline_asm


def target_without_gpu(gpu: Gpu) -> None:
    """Make Triton compile for `gpu`."""

    def launch_directly(*_: object) -> None:
        raise UnsupportedError("the simulator cannot launch a compiled kernel directly")

    target = GPUTarget("hip", gpu.gfx, gpu.warp_size) if gpu.is_amd else GPUTarget("cuda", gpu.arch, gpu.warp_size)
    properties: dict[str, object] = {
        "max_shared_mem": gpu.shared_memory_kb * 1024,
        "max_num_regs": gpu.registers_per_multiprocessor,
        "multiprocessor_count": gpu.multiprocessors,
        "warpSize": gpu.warp_size,
    }
    if gpu.is_amd:
        properties |= {"arch": gpu.gfx, "max_threads_per_sm": gpu.threads_per_multiprocessor}
        ir.builder.create_inline_asm = _refuse_ptx
    # Code that sizes its grid by occupancy needs some count of registers; this one is typical.
    loaded = object(), object(), 32, 0, MAX_THREADS
    stub = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda _device=0: 0,
        get_active_torch_device=lambda: torch.device("cuda", 0),
        launcher_cls=lambda *_: launch_directly,
        utils=SimpleNamespace(get_device_properties=lambda _: properties, load_binary=lambda *_: loaded),
    )
    driver.set_active(stub)


def _refuse_ptx(builder: Any, assembly: str, constraints: str, *args: Any) -> Any:
    """Refuse PTX by name. AMD's compiler would end the process, or report only that its linker failed."""
    code = re.sub(r"(?s)/\*.*?\*/|(//|;)[^\n]*", "", assembly)
    if _PTX_TYPE.search(code) or _PTX_CONSTRAINTS & {part.strip("=&+ ") for part in constraints.split(",")}:
        raise ValueError("this inline assembly is NVIDIA's PTX, which an AMD GPU cannot run")
    return _stock_inline_asm(builder, assembly, constraints, *args)


def check_resources(metadata: Any, gpu: Gpu) -> None:
    """Apply the limits that Triton checks only when it loads a kernel onto a GPU."""
    for used, limit, name in (
        (metadata.shared, gpu.shared_memory_kb * 1024, "shared memory"),
        (getattr(metadata, "tmem_size", None) or 0, MAX_TENSOR_MEMORY, "tensor memory"),
        (metadata.num_warps * gpu.warp_size, MAX_THREADS, "threads"),
    ):
        if used > limit:
            raise OutOfResources(used, limit, name)


def checked_grid(grid: Any, warps: int, gpu: Gpu) -> Grid:
    """Return a grid's three sizes, or raise if the driver would refuse that many programs of `warps` warps."""
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    runtime, limits = "CUDA", MAX_CUDA_GRID
    if gpu.is_amd:
        runtime, limits = "HIP", (MAX_HIP_THREADS // (warps * gpu.warp_size), MAX_HIP_PROGRAMS, MAX_HIP_PROGRAMS)
    if any(not 0 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise ValueError(f"the grid {(x, y, z)} is outside {runtime}'s limits of {limits}")
    return x, y, z
