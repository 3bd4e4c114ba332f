"""Modes that observe PyTorch's operators. PyTorch's private dispatch API is imported here and nowhere else."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._guards import TracingContext
from torch._library import triton as library_triton
from torch._subclasses import fake_tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, enable_reentrant_dispatch
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "CastingLayer",
    "HostWatch",
    "OperatorWatch",
    "allow_fake_cuda_tensors",
    "default_device",
    "gradients",
    "in_function_mode",
    "is_factory",
    "is_registered_operator",
    "launch_wrapped_kernels_directly",
    "look_inside",
    "tree_leaves",
    "tree_map_only",
    "unobserved",
    "watch_new_threads",
    "without_function_modes",
    "without_modes",
]

_TO_HOST = {"numpy", "tolist", "__array__"}


@contextmanager
def unobserved() -> Iterator[None]:
    """A context for the grader's own tensor work, which no mode may see or redirect."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def without_function_modes() -> AbstractContextManager[object]:
    """A context in which no `TorchFunctionMode` is called. Operators are still observed."""
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    """A context outside all of this thread's modes. Unlike in `unobserved`, code may enter modes of its own there."""
    left = [torch._C._pop_torch_function_stack() for _ in _get_current_function_mode_stack()]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(left):
            torch._C._push_on_torch_function_stack(mode)


def allow_fake_cuda_tensors() -> None:
    """From now on, a compiler's fake tensors may be on a GPU that `torch.cuda` only pretends to have."""
    vars(fake_tensor).update(init_gpu_context=lambda _device: None)
    mode: Any = fake_tensor.FakeTensorMode
    mode.avoid_device_init = True
    # Indexing switches to a tensor's device, which a CPU build cannot do for `cuda`. It gets the CPU's guard.
    c10, cpu, cuda = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so")), 0, 1
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[cuda] = guards[cuda] or guards[cpu]


class OperatorWatch(TorchDispatchMode):
    """A mode that calls `run(operator, args, kwargs)` in place of each of this thread's operators."""

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if _is_composite(func):
                with self, nullcontext() if func.is_view else enable_reentrant_dispatch():
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
            return self._run(func, args, kwargs or {})


@cache
def _is_composite(func: Any) -> bool:
    """Whether an operator only calls others.

    Autograd's layer splits these up. Where that layer is off, as under `inference_mode`, they reach a mode whole.
    """
    if func.namespace != "aten" or not torch._C._dispatch_has_kernel(func.name()):
        return False
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


class HostWatch(TorchFunctionMode):
    """A mode that reports when Python reads a tensor's values, which needs no operator."""

    def __init__(self, report: Callable[[str, torch.Tensor], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        targets = (*args[1:2], kwargs.get("device")) if name == "to" else ()
        moves = name == "cpu" or any(isinstance(to, str | torch.device) and str(to) == "cpu" for to in targets)
        if name in _TO_HOST or (moves and not args[0].is_cpu):
            self._report(name, args[0])
        return func(*args, **kwargs)


class CastingLayer:
    """A layer of the dispatcher at autocast's level. It borrows the key of a device that the grader never uses."""

    _KEY = "AutocastIPU"

    def __init__(self) -> None:
        self._key = getattr(torch._C.DispatchKey, self._KEY)
        self._kernels, self._others = (torch.library.Library(name, "IMPL", self._KEY) for name in ("aten", "_"))
        self._others.fallback(torch.library.fallthrough_kernel)

    def add(
        self, names: Sequence[str], run: Callable[[Any, Sequence[Any], dict[str, Any]], Any], only_cast_on_cuda: bool
    ) -> None:
        """Call `run(operator, args, kwargs)` in place of these operators, or of the overloads that CUDA's layer has."""

        def kernel(func: Any, /, *args: Any, **kwargs: Any) -> Any:
            with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(self._key)):
                return run(func, args, kwargs)

        has = torch._C._dispatch_has_kernel_for_dispatch_key
        for packet in (getattr(torch.ops.aten, name) for name in names):
            for func in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(func.name()) and (
                    has(func.name(), "AutocastCUDA") or not only_cast_on_cuda
                ):
                    self._kernels.impl(func, partial(kernel, func))

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch._C._IncludeDispatchKeyGuard(self._key), torch._C._SetExcludeDispatchKeyGuard(self._key, False):
            yield

    @staticmethod
    def without_cpu_casts() -> AbstractContextManager[object]:
        return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def look_inside(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], enter: Callable[[], AbstractContextManager[None]]
) -> Any:
    """Run the body of a `torch.library` operator inside `enter()`. A mode would otherwise see only its name."""
    keys = torch._C.DispatchKey
    key = keys.CUDA if torch.cuda.is_initialized() or func.has_kernel_for_dispatch_key(keys.CUDA) else keys.CPU
    with torch._C._EnableTorchFunction(), enter():
        return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def gradients(
    outputs: Sequence[tuple[torch.Tensor, torch.Tensor]], wanted: Sequence[Any]
) -> Sequence[torch.Tensor | None]:
    """Do as `torch.autograd.grad`, for pairs of an output and its upstream gradient, on this thread.

    That function would run the backward pass outside every `TorchFunctionMode`.
    """
    if not (outputs and wanted):
        return [None] * len(wanted)
    roots, upstream = zip(*outputs, strict=True)
    with torch.autograd.set_multithreading_enabled(False):
        return _engine_run_backward(roots, upstream, False, False, tuple(wanted), True, accumulate_grad=False)


def is_factory(func: Any) -> bool:
    """Whether a function makes its tensor on the default device unless it is given one, as `torch.zeros` does."""
    return func in _device._device_constructors()


def is_registered_operator(func: Any) -> bool:
    """Whether a function is one of `torch.ops`."""
    return isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def default_device() -> torch.device | None:
    """The device that `torch.set_default_device` or `with torch.device(...)` has chosen for this thread, if any."""
    modes = _get_current_function_mode_stack()
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def in_function_mode(kind: type) -> bool:
    """Whether this thread is in a `TorchFunctionMode` of that class."""
    return any(isinstance(mode, kind) for mode in _get_current_function_mode_stack())


def launch_wrapped_kernels_directly() -> None:
    """From now on, `torch.library.wrap_triton` changes nothing about a launch, except under `torch.compile`.

    It would otherwise launch through a higher-order operator, which no mode can look inside.
    """
    enabled = library_triton.is_wrap_triton_enabled
    library_triton.is_wrap_triton_enabled = lambda: enabled() and TracingContext.try_get() is not None


def watch_new_threads(enter: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, every thread of this process runs inside the context that `enter` makes."""
    start = threading.Thread.start

    def start_watched(thread: threading.Thread) -> None:
        run = thread.run

        def run_watched() -> None:
            with enter():
                run()

        thread.run = run_watched  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_watched  # type: ignore[method-assign,assignment]
