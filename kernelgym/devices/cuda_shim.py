"""Lets code written for CUDA run unchanged on CPU or meta tensors."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, SimpleNamespace, WrapperDescriptorType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelgym.devices import autocast, host_tensors
from kernelgym.devices.gpus import Gpu
from kernelgym.devices.torch_errors import lacks_cuda
from kernelgym.runner.dispatch import default_device, is_factory

# Recurrent layers look for cuDNN once their weights say that they are on a GPU.
warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")
HIP_VERSION = "7.0.0"  # the first ROCm for all of AMD's GPUs in the table
_TENSOR: Any = torch.Tensor
_ANSWERS = {
    _TENSOR.is_cuda.__get__: True,
    _TENSOR.is_cpu.__get__: False,
    _TENSOR.device.__get__: torch.device("cuda", 0),
    _TENSOR.get_device: 0,
}
_ABOUT_PLACES = re.compile(r"to|cuda|cpu|pin_memory|_parse_to|numpy|tolist|type_as|type")
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)


def passes_through(func: Callable[..., Any], types: Sequence[type], kwargs: dict[str, Any]) -> bool:
    """Whether a call is one of PyTorch's own that has nothing to do with devices, so that no shim would change it."""
    if "device" in kwargs or "pin_memory" in kwargs or any(kind is not _TENSOR for kind in types):
        return False
    return _ignores_devices(func) and not (torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


@lru_cache(4096)
def _ignores_devices(func: Callable[..., Any]) -> bool:
    own = isinstance(func, _BUILT_IN) or getattr(func, "__module__", "") in ("torch.nn.functional", "torch.nn.init")
    return own and not (func in _ANSWERS or is_factory(func) or _ABOUT_PLACES.fullmatch(func.__name__))


class CudaShim(TorchFunctionMode):
    """A mode in which tensors say that they are on `cuda:0`, and every request for a GPU gets `place`.

    With `keeps_host`, tensors that would be on the host of a machine with a GPU say so, and are kept apart. Shims may
    be nested, so that very `place` object names the GPU too, though an equal one names the host.
    """

    def __init__(self, place: torch.device, keeps_host: bool = False) -> None:
        super().__init__()
        self._place, self._keeps_host = place, keeps_host
        autocast.allow_inside(CudaShim)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ANSWERS:
            return func(*args) if self._keeps_host and host_tensors.is_on_host(args[0]) else _ANSWERS[func]
        if func is torch._C._nn._parse_to:  # `Module.to` goes on to pass the device to each tensor
            return func(*args, **kwargs)
        if func in (_TENSOR.cuda, _TENSOR.pin_memory):  # a kernel may use pinned memory
            func, args, kwargs = _TENSOR.to, (args[0], self._place), {}
        if kwargs.pop("pin_memory", False):
            kwargs["device"] = self._place
        if is_factory(func) and kwargs.get("device") is None and (default := default_device()):
            kwargs["device"] = self._place if default.type == self._place.type else default
        if func is _TENSOR.to:
            args = [args[0], *map(self._redirect, args[1:2]), *args[2:]]
        if "device" in kwargs:
            kwargs["device"] = self._redirect(kwargs["device"])
        with autocast.casting((args, kwargs)):
            if self._keeps_host:
                return host_tensors.call(func, args, kwargs, self._goes_to_host(func, args, kwargs))
            return func(*args, **kwargs)

    def _redirect(self, device: object) -> object:
        names_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
        return self._place if names_gpu else device

    def _goes_to_host(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool | None:
        """Whether a call puts its result on the host, or None if the result stays with the operands."""
        target = kwargs.get("device")
        if func in (_TENSOR.to, _TENSOR.type_as) and target is None:
            target = args[1] if len(args) > 1 else kwargs.get("other")
        if isinstance(target, torch.Tensor):
            return host_tensors.is_on_host(target)
        if isinstance(target, str | torch.device):
            return target is not self._place and str(target).startswith("cpu")
        from_nothing = is_factory(func) and not any(isinstance(arg, torch.Tensor) for arg in (*args, *kwargs.values()))
        return True if from_nothing or func is _TENSOR.cpu else None


class _Idle(nullcontext[None]):
    """A fake stream, event or device guard. It does nothing, since CPU work ends before anything can wait for it."""

    cuda_stream = 0

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def synchronize(self, *_: object) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize

    def record_event(self, *_: object) -> "_Idle":
        return self

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: object) -> float:
        return 1.0


def _is_stand_in(value: object) -> bool:
    """Whether this is one of the shim's fakes, which may lack an attribute that the real object has."""
    return isinstance(value, SimpleNamespace | _Idle)


def needs_real_gpu(error: BaseException) -> bool:
    """Whether PyTorch refused something that this shim does not cover."""
    return _is_stand_in(getattr(error, "obj", None)) or lacks_cuda(error)


def fake_cuda_module(gpu: Gpu) -> None:
    """Make `torch.cuda` describe `gpu` for the rest of this process's life."""
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.arch // 10,
        minor=gpu.arch % 10,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        shared_memory_per_block_optin=gpu.shared_memory_kb * 1024,
        total_memory=int(gpu.memory_gb * 2**30),
        L2_cache_size=int(gpu.l2_mb * 2**20),
        shared_memory_per_block=(gpu.shared_memory_kb if gpu.is_amd else 48) * 1024,
        shared_memory_per_multiprocessor=gpu.shared_memory_kb * 1024 + gpu.reserved_shared_bytes,
        regs_per_multiprocessor=gpu.registers_per_multiprocessor,
        warp_size=gpu.warp_size,
    )
    if gpu.is_amd:
        properties.gcnArchName = f"{gpu.gfx}:sramecc+:xnack-"
        vars(torch.version).update(hip=HIP_VERSION, cuda=None)
    elif torch.version.hip:
        vars(torch.version).update(hip=None)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": (properties.major, properties.minor),
        "get_device_properties": properties,
        "mem_get_info": (properties.total_memory, properties.total_memory),
        "set_device": None,
        "synchronize": None,
        "empty_cache": None,
        "init": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)
    for name in ("Stream", "Event", "stream", "current_stream", "default_stream", "device", "device_of"):
        setattr(torch.cuda, name, _Idle)
    for name in ("range", "range_push", "range_pop", "mark"):
        setattr(torch.cuda.nvtx, name, _Idle)
    _TENSOR.record_stream = _Idle.synchronize
    from_numpy = torch.from_numpy  # no mode sees it
    torch.from_numpy = lambda ndarray: host_tensors.mark(from_numpy(ndarray), on_host=True)
