"""Runs a kernel on the CPU once it has compiled. Triton's interpreter is patched to behave more like its compiler."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.nvidia.compiler import CUDAOptions
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.hip import libdevice as hip_libdevice
from triton.runtime import JITFunction
from triton.runtime import interpreter as stock

from kernelgym.backends.base import OutOfBoundsError, UnsupportedError
from kernelgym.backends.triton import reductions
from kernelgym.backends.triton.batches import Batches
from kernelgym.backends.triton.builder import Builder
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.memory import Memory
from kernelgym.backends.triton.numerics import to_float
from kernelgym.backends.triton.replay import Replays, is_recording
from kernelgym.backends.triton.rewrite import rewrite, static_range, tensor_range
from kernelgym.backends.triton.schedule import Schedule
from kernelgym.backends.triton.shortcuts import shortcuts
from kernelgym.devices.gpus import Gpu, gpu_spec
from kernelgym.runner.dispatch import tree_leaves, tree_map_only

_ABSENT = object()
_PATCHED = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


class Interpreter:
    """Runs Triton kernels on the CPU. The language is patched only during a launch, so compiling still works."""

    def __init__(self) -> None:
        self._builder = stock.interpreter_builder
        self._builder.__class__ = Builder  # the stock patches are bound to this one instance
        self._replays = Replays()
        self.imitate(gpu_spec("h100"))
        self._functions: dict[int, tuple[Any, Callable[..., Any]]] = {}
        self._lock = threading.Lock()
        language = _stock_patches()
        self._patches = [*language, *self._replays.patches(language), *_libdevice_patches(), *self._call_patches()]
        self._patches += [*shortcuts(), *_tensor_patches()]
        self._patches += [*_constexpr_patches(), (tl, "dot_scaled", _dot_scaled)]
        self._patches += [(tl, "range", tensor_range), (tl, "static_range", static_range)]
        for owner in (tl, tl.core):
            self._patches += [(owner, name, getattr(reductions, name)) for name in ("reduce", "associative_scan")]
        self._patches = [(*place, new) for place, new in {patch[:2]: patch[2] for patch in self._patches}.items()]
        self._originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in self._patches]
        # For `from triton.language import load`, which no patch of a module can reach.
        self._replacements = {id(old): new for (*_, old), (*_, new) in zip(self._originals, self._patches, strict=True)}

    def imitate(self, gpu: Gpu) -> None:
        """Compute as `gpu` does. `tl.dot` uses TF32 by default wherever that is among the allowed precisions."""
        precisions = (CUDAOptions if gpu.has_tf32 else HIPOptions).allowed_dot_input_precisions
        self._builder.gpu = gpu
        self._replays.clear()
        self._builder.options = dataclasses.replace(
            self._builder.options, sanitize_overflow=False, allowed_dot_input_precisions=precisions
        )

    def run(
        self,
        kernel: Any,
        arguments: dict[str, Any],
        counter: WorkCounter,
        memory: Memory,
        schedule: Schedule | None = None,
        may_fuse: bool = True,
    ) -> None:
        """Run a launch. `may_fuse` is its `enable_fp_fusion`, which is followed only for AMD's GPUs."""
        schedule = schedule or Schedule()
        with self._lock, _as_our_failure(), self._patched(), np.errstate(all="ignore"):
            self._builder.counter, self._builder.memory, self._builder.schedule = counter, memory, schedule
            self._builder.fuses = may_fuse and self._builder.gpu.is_amd
            function = self._function(kernel)
            values = {
                parameter.name: value
                if parameter.is_constexpr
                else _runtime_value(value, memory, parameter.annotation_type)
                for parameter, value in zip(kernel.params, arguments.values(), strict=True)
            }
            self._builder.set_grid_dim(*counter.grid)
            program = partial(function, **values)
            schedule.run(counter.programs(), self._builder.set_grid_idx, program, Batches(self._builder, program).run)

    def _function(self, kernel: Any) -> Callable[..., Any]:
        if id(kernel) not in self._functions:  # hashing a kernel would parse it and all that it calls
            self._functions[id(kernel)] = kernel, rewrite(kernel, self._replacements)
        return self._functions[id(kernel)][1]

    def _call_patches(self) -> Iterator[tuple[Any, str, Any]]:
        """The patches that interpret device functions, whether called by name or as a tensor's methods."""
        yield JITFunction, "__call__", lambda kernel, *args, **kwargs: self._function(kernel)(*args, **kwargs)
        for name, member in vars(tl.tensor).items():
            if isinstance(member, JITFunction):
                yield tl.tensor, name, lambda *args, _member=member, **kwargs: _member(*args, **kwargs)

    @contextmanager
    def _patched(self) -> Iterator[None]:
        _apply(self._patches)
        try:
            yield
        finally:
            _apply(self._originals)


@contextmanager
def _as_our_failure() -> Iterator[None]:
    """Report an error in the interpreter as its own. A kernel that compiles can only overrun or fail an assertion."""
    try:
        yield
    except (OutOfBoundsError, UnsupportedError, AssertionError, MemoryError, RecursionError):
        raise
    except Exception as error:
        message = f"the simulator cannot run this kernel, though it compiles ({type(error).__name__}: {error})"
        raise UnsupportedError(message).with_traceback(error.__traceback__) from error


def tensors_behind(arguments: object) -> Iterator[torch.Tensor]:
    """The tensors in a launch's arguments, with those inside tensor descriptors and `triton.reinterpret`."""
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(base := getattr(leaf, "base", None), "data_ptr"):
            yield from tensors_behind(base)


def _apply(patches: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in patches:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


def _stock_patches() -> list[tuple[Any, str, Any]]:
    """Record the patches of Triton's own interpreter once. Triton would search the language again at every call."""
    before = [dict(vars(owner)) for owner in _PATCHED]
    stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changes = [
        (owner, name, value, old.get(name, _ABSENT))
        for owner, old in zip(_PATCHED, before, strict=True)
        for name, value in vars(owner).items()
        if old.get(name, _ABSENT) is not value
    ]
    to_ir = tl.dtype.to_ir  # which lacks AMD's float8 types
    _apply([(owner, name, old) for owner, name, _, old in changes])
    any_to_ir = tl.dtype, "to_ir", lambda dtype, builder: dtype if dtype.is_fp8() else to_ir(dtype, builder)
    return [*((owner, name, new) for owner, name, new, _ in changes), any_to_ir]


def _tensor_patches() -> Iterator[tuple[Any, str, Any]]:
    """Let the builder say what a tensor is worth to Python, since one array may hold the values of many programs."""
    builder = stock.interpreter_builder

    def is_true(tensor: Any) -> bool:
        # The language itself asks only whether it was given a tensor, as it does in the compiler.
        return is_recording() or tensor.numel.value > 1 or bool(builder.scalar(tensor.handle))

    def transposed(tensor: Any) -> Any:
        *others, rows, columns = tensor.type.shape
        handle = stock.TensorHandle(tensor.handle.data.swapaxes(-1, -2), tensor.handle.dtype)
        return tl.tensor(handle, tl.block_type(tensor.dtype, [*others, columns, rows]))

    yield tl.tensor, "__bool__", is_true
    yield tl.tensor, "__index__", lambda tensor: int(builder.scalar(tensor.handle))
    yield tl.tensor, "T", property(transposed)


def _constexpr_patches() -> Iterator[tuple[Any, str, Any]]:
    """Make `CONSTANT * tensor` a tensor, as the compiler does. A constexpr's own operators would wrap the result."""
    for name in (f"__{operator}__" for operator in _OPERATORS.split()):
        method = getattr(tl.constexpr, name)

        def apply(constant: Any, other: Any, _stock: Any = method) -> Any:
            return NotImplemented if isinstance(other, tl.tensor) else _stock(constant, other)

        yield tl.constexpr, name, apply


def _libdevice_patches() -> Iterator[tuple[Any, str, Any]]:
    """Send libdevice's functions through the builder. As in the compiler, the common module is the GPU's own."""
    for module in (cuda_libdevice, hip_libdevice):
        for name, member in vars(module).items():
            if tl.core.is_builtin(member):

                def call(*args: Any, _member: Any = member, **kwargs: Any) -> Any:
                    return _member(*args, **kwargs, _semantic=stock.interpreter_semantic)

                yield module, name, call
    for name, member in (vars(libdevice) | vars(hip_libdevice)).items():
        if isinstance(member, FunctionType):

            def choose(*args: Any, _name: str = name, **kwargs: Any) -> Any:
                module = hip_libdevice if stock.interpreter_builder.gpu.is_amd else cuda_libdevice
                return getattr(module, _name)(*args, **kwargs)

            yield libdevice, name, choose


def _dot_scaled(*args: Any, **kwargs: Any) -> Any:
    """Call `tl.dot_scaled` with its formats as constexprs, which is how the compiler passes them."""
    args, kwargs = tree_map_only(str, tl.constexpr, (args, kwargs))
    return tl.core.dot_scaled(*args, **kwargs)


def _runtime_value(value: Any, memory: Memory, annotation: str = "") -> Any:
    """Convert an argument as a launch does. A number takes the type with which its parameter is annotated."""
    if isinstance(value, tuple):
        items = (_runtime_value(item, memory) for item in value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if annotation and isinstance(value, int | float):
        dtype = tl.str_to_ty(annotation, None)
        if dtype.is_floating():
            return tl.tensor(to_float(np.array([value]), dtype), dtype)
        return tl.tensor(stock.TensorHandle(np.array([value]).astype(stock._get_np_dtype(dtype)), dtype), dtype)
    if isinstance(value, float):
        return tl.tensor(stock.interpreter_builder.get_fp32(value), tl.float32)
    if isinstance(value, bool):
        return tl.tensor(stock.interpreter_builder.get_int1(value), tl.int1)
    converted = stock._implicit_cvt(value)
    if isinstance(converted, tl.core.tensor_descriptor_base):
        converted.handle.base.data[0] = memory.address(next(tensors_behind(value)))
        converted.handle.rounds_to_tf32 = getattr(value, "round_f32_to_tf32", False)
    elif hasattr(value, "data_ptr"):
        converted.handle.data[0] = memory.address(next(tensors_behind(value)))
    return converted
