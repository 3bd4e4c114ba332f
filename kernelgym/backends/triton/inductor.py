"""Lets code that Inductor generated run. Inductor's private API is imported here and nowhere else."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


def restore_grid() -> None:
    """Supply `grid`, which PyTorch has dropped. Its older output imports it, as KernelBook's rows do."""
    vars(triton_heuristics).setdefault("grid", _grid)


def _grid(*sizes: int) -> Callable[[Mapping[str, Any]], tuple[int, ...]]:
    """A grid with a program for each block. The last size is that of the x axis."""
    axes = list(zip(reversed(sizes), ("XBLOCK", "YBLOCK", "ZBLOCK"), strict=False))
    return lambda arguments: tuple(-(-size // arguments.get(block, 1)) for size, block in axes)


def fake_inductor_runtime() -> None:
    """Without a GPU, supply what that code takes from a CUDA build, and launch its kernels as any others are."""
    vars(torch.cuda).update(_DeviceGuard=lambda _device: nullcontext())
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda _device: 0)
    vars(torch._C._dynamo.guards).update(_empty_strided_cuda=_empty_strided_cuda)
    vars(triton_helpers).update(set_driver_to_gpu=lambda: None)
    for owner, name, method in ((AsyncCompile, "triton", _load), (CachingAutotuner, "run", _launch)):
        setattr(owner, name, method)


def describe_simulated_gpu() -> None:
    """Make Inductor ask `torch.cuda` about the GPU as it is now. It keeps the function that it found at import."""
    interface: Any = CudaInterface
    interface.get_device_properties = staticmethod(torch.cuda.get_device_properties)


def _empty_strided_cuda(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _load(_compiler: Any, kernel_name: str, source_code: str, device_str: str = "cuda") -> Any:
    return getattr(PyCodeCache.load(source_code), kernel_name)


def _launch(tuner: Any, *args: Any, stream: Any, **kwargs: Any) -> Any:
    """Launch with the first of the configs that Inductor would choose among."""
    config = tuner.configs[0]
    args, grid = tuner._interpret_args_grid(args, config)
    return tuner.fn[grid](*args, **kwargs, **config.kwargs, num_warps=config.num_warps, num_stages=config.num_stages)
