"""The TileLang backend. TileLang's private API is used here and nowhere else."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang import tvm
from tilelang.autotuner import AutoTuner
from tilelang.contrib import nvcc
from tilelang.jit import JITImpl, JITKernel
from tilelang.jit.adapter import TVMFFIKernelAdapter

from kernelgym.backends.base import BuildFailure, Mode, Observer
from kernelgym.backends.dsl.errors import is_missing_from, lacks_gpu, passed_through, shortened
from kernelgym.backends.dsl.native import NativeBackend, cached_build, kernels_in
from kernelgym.backends.extension import diagnostics
from kernelgym.backends.registry import MAX_CONFIGS
from kernelgym.backends.triton.target import MAX_THREADS
from kernelgym.devices.gpus import Gpu
from kernelgym.errors import CompilerError, InfraError

_PACKAGE = Path(tilelang.__file__).parent
_COMPILER = tuple(_PACKAGE / name for name in ("language", "jit/__init__.py", "cache", "engine", "autotuner"))
_PLACE = re.compile(r"\s*--> .*solution\.py:(\d+)(?s:.*)")
_SIGNATURE = re.compile(r"`[\w.]*?(\w+)\(0: [^`]*`")
_STRIDE, _SCALAR = 1, 2  # where TileLang finds the value of a symbolic size, if not in a shape
_NVCC = "nvcc: "
_NVCC_OUTPUT = re.compile(r"(?s)\nCompilation error:\n(.*)\nCommand: ")
_stock_build, _stock_nvcc = JITKernel._compile_and_create_adapter, nvcc.compile_cuda
_stock_tune, _stock_time, _stock_tir = AutoTuner.run, AutoTuner._benchmark_target, JITImpl.get_tir


class TileLangBackend(NativeBackend):
    """The backend for TileLang, which writes CUDA and gives it to nvcc."""

    def __init__(self) -> None:
        super().__init__()
        self._built: dict[str, Any] = {}  # what nvcc has made, by kernel
        self._last_error: Exception | None = None  # why the autotuner last gave up on a config
        self._call_error: Exception | None = None  # `tilelang.jit` both compiles and calls, so a traceback cannot tell

    def warm(self) -> None:
        """Importing this module has loaded the compiler."""

    def readable(self) -> tuple[Path, ...]:
        return (Path(home),) if (home := tilelang.env.CUDA_HOME) else ()

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().install(mode, gpu, observer, building)
        if not (tilelang.env.CUDA_HOME and Path(nvcc.get_nvcc_compiler()).exists()):
            raise InfraError("TileLang needs nvcc. Install the CUDA toolkit, and set CUDA_HOME to its folder.")
        os.environ.update(TILELANG_DISABLE_CACHE="1", TILELANG_AUTO_TUNING_CPU_COUNTS="1")
        _say_there_is_a_gpu()
        _use_default_runtime()
        nvcc.compile_cuda = self._run_nvcc
        JITImpl.get_tir = _tir_with_origin
        JITKernel._compile_and_create_adapter = lambda *args: self._compile(*args)
        TVMFFIKernelAdapter._convert_torch_func = lambda adapter: self._callable(adapter)
        AutoTuner.run = lambda *args, **kwargs: self._tune(*args, **kwargs)
        AutoTuner._benchmark_target = lambda *args, **kwargs: self._time_config(*args, **kwargs)

    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        compiling = isinstance(error, CompilerError) or passed_through(error, *_COMPILER)
        if not (compiling or is_missing_from(error, "tilelang")) or error is self._call_error or lacks_gpu(error):
            return None
        place, text = _PLACE.search(str(error)), _SIGNATURE.sub(r"\1", _PLACE.sub("", str(error)))
        if not (isinstance(error, CompilerError) or text.startswith(_NVCC)):  # TVM's FFI changes an error's type
            first, _, rest = text.strip().partition("\n")  # what follows is mostly the compiler's own code
            text = f"{type(error).__name__}: {first}" + f"\n{rest}" * first.endswith(":")
        return BuildFailure(shortened(text), int(place[1]) if place else None)

    def hint(self, message: str) -> str | None:
        return "T.Kernel takes at most three grid sizes." if "grid_size.size() <= 3" in message else None

    def _compile(self, kernel: Any, function: Any, outputs: Any) -> Any:
        if kernel.target.kind.name != "cuda" or kernel.execution_backend != "tvm_ffi":
            raise CompilerError('This grader takes GPU kernels. Leave `target` out, or make it "cuda".')
        with self._building():
            try:
                adapter = _stock_build(kernel, function, outputs)
                adapter._kernelgym_files = _files_of(function)
                for name, compiled in kernel.artifact.device_mod.functions.items():
                    self._record(name.name_hint, compiled.attrs, adapter._kernelgym_files)
            except Exception as error:
                self._last_error = error
                raise
            if self._runs:
                _executable(adapter).jit()  # the host's part, which the first call would build on its own time
        return adapter

    def _run_nvcc(self, code: str, target_format: str = "ptx", arch: Any = None, options: Any = None, **kw: Any) -> Any:
        def build() -> bytes:
            try:
                return bytes(_stock_nvcc(code, target_format, arch, options, **kw))
            except RuntimeError as error:
                output = _NVCC_OUTPUT.search(str(error))
                raise CompilerError(_NVCC + diagnostics.errors(output[1] if output else str(error), {})) from None

        # The folders of headers are left out, since they may differ between a compiler's machine and a GPU's.
        flags = [option for option in options or () if not option.startswith("-I")]
        binary = cached_build(repr((code, arch, flags, tilelang.__version__)), f"kernel.{target_format}", build)
        self._built |= {kernel.name: kernel for kernel in kernels_in(binary)}
        return bytearray(binary)

    def _record(self, name: str, attributes: Any, files: frozenset[Path]) -> None:
        """Note a kernel's resources, and apply the limits that a GPU applies only at the launch."""
        threads = 1
        for axis, size in attributes.get("thread_extent", {}).items():
            threads *= _fixed(size) if axis.startswith("threadIdx") else 1
        shared, limit = _fixed(attributes.get("dyn_shared_memory_buf", 0)), self._gpu.shared_memory_kb * 1024
        if shared > limit:
            raise CompilerError(f"{name} needs {shared} bytes of shared memory, and {self._gpu.name} has {limit}.")
        if threads > MAX_THREADS:
            raise CompilerError(f"{name} has {threads} threads in a block, and the limit is {MAX_THREADS}.")
        if built := self._built.get(name):
            self._note_built([replace(built, shared_bytes=built.shared_bytes + shared)], files)

    def _tune(self, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Tune among the first few configs. With no GPU, each is compiled and the first that compiles wins."""
        configs = tuner.configs
        tuner.configs = (
            (lambda *a, **k: list(configs(*a, **k))[:MAX_CONFIGS]) if callable(configs) else list(configs)[:MAX_CONFIGS]
        )
        self._last_error = None
        with self._building(), self._observer.tuning():
            try:
                return _stock_tune(tuner, *args, **kwargs)
            except RuntimeError as error:
                if self._last_error:  # the tuner says only that no config worked
                    raise self._last_error from error
                raise

    def _time_config(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return _stock_time(*args, **kwargs) if self._runs else (1.0, None)
        except Exception as error:
            self._last_error = self._call_error = error
            raise

    def _callable(self, adapter: Any) -> Callable[..., Any]:
        """Make the function that calls a kernel. PyTorch allocates the outputs, so they have guard zones."""
        function, outputs = adapter.prim_func, adapter.result_idx
        name, count = str(function.attrs["global_symbol"]), len(adapter.params) - len(outputs)
        layouts, adapter._kernelgym_files = _output_layouts(adapter), _files_of(function)

        def call(*inputs: Any) -> Any:
            if len(inputs) != count:
                raise ValueError(f"{name} takes {count} inputs, but was given {len(inputs)}")
            given = iter(inputs)
            values = [None if at in outputs else next(given) for at in range(len(adapter.params))]
            for at, (shape, dtype) in zip(outputs, layouts(values), strict=True):
                values[at] = torch.empty(shape, dtype=dtype, device="cuda")
            tensors = (value for value in values if isinstance(value, torch.Tensor))
            self._launch(name, adapter._kernelgym_files, tensors, lambda: _executable(adapter)(*values))
            return values[outputs[0]] if len(outputs) == 1 else [values[at] for at in outputs]

        def call_noting_errors(*inputs: Any) -> Any:
            try:
                return call(*inputs)
            except Exception as error:
                self._call_error = error
                raise

        return call_noting_errors


def _say_there_is_a_gpu() -> None:
    """Correct what the autotuner's modules noted when they were imported, in the fork server, which sees no GPU."""
    for name in ("utils.device", "profiler.bench", "profiler.torch_bench"):
        if module := sys.modules.get(f"tilelang.{name}"):
            vars(module).update(IS_CUDA=True, Event=torch.cuda.Event)
    vars(sys.modules["tilelang.profiler.bench"]).update(device="cuda")


def _use_default_runtime() -> None:
    """Launch every kernel through TVM's FFI. The other ways need a driver to build, and run the same device code."""
    if not (modules := sys.modules.get("tilelang.backend.module")):  # TileLang 0.1.12
        choose = sys.modules["tilelang.backend.execution_backend"].resolve_execution_backend_spec
        for name in ("tilelang.backend.execution_backend", "tilelang.jit.kernel"):
            vars(sys.modules[name]).update(resolve_execution_backend_spec=lambda _, target: choose("auto", target))
        return
    stock = modules.BackendModule.resolve_execution_backend

    def resolve(module: Any, _requested: str | None, target: Any) -> Any:
        runtime = stock(module, "auto", target)
        object.__setattr__(runtime, "supports_callee_allocated_outputs", False)  # the module accepts no copy of it
        return runtime

    modules.BackendModule.resolve_execution_backend = resolve


@cache
def _executable(adapter: Any) -> Any:
    return adapter._make_executable()


def _tir_with_origin(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build the function for a `tilelang.jit` call. One that is made from a template forgets where it was written."""
    function = _stock_tir(jit, *args, **kwargs)
    if not _files_of(function):
        function.orig_func = getattr(jit.func, "orig_func", None)
    return function


def _files_of(function: Any) -> frozenset[Path]:
    """The file in which a kernel was written, if TileLang has kept that. Version 0.1.12 records no spans."""
    if span := function.span:
        return frozenset([Path(span.source_name.name)])
    written = getattr(function, "orig_func", None)
    return frozenset([Path(written.__code__.co_filename)] if written else [])


def _fixed(size: Any) -> int:
    """A size that is known at compile time, or else 1."""
    return int(size) if isinstance(size, int | tvm.tirx.IntImm) else 1


def _output_layouts(adapter: Any) -> Callable[[Sequence[Any]], list[tuple[list[int], torch.dtype]]]:
    """Make a function from a call's arguments to the shape and the type of each output."""
    given = adapter.dynamic_symbolic_map.items() if adapter.result_idx else ()
    symbols = {var: place for var, place in given if place[1] not in adapter.result_idx and "int" in str(var.dtype)}
    outputs, places = [adapter.params[at] for at in adapter.result_idx], list(symbols.values())

    @lru_cache
    def at_sizes(sizes: tuple[int, ...]) -> list[tuple[list[int], torch.dtype]]:
        known = {var: tvm.tirx.IntImm(var.dtype, size) for var, size in zip(symbols, sizes, strict=True)}
        simplify, substitute, layouts = tvm.arith.Analyzer().simplify, tvm.tirx.stmt_functor.substitute, []
        for output in outputs:
            shape = [n if isinstance(n, int) else int(simplify(substitute(n, known))) for n in output.shape]
            dtype = output.torch_dtype()
            if output.dtype.bits < 8:  # several values share a byte
                shape[-1] = shape[-1] * output.dtype.bits * output.dtype.lanes // (8 * dtype.itemsize)
            layouts.append((shape, dtype))
        return layouts

    def size(values: Sequence[Any], kind: int, at: int, axis: int, scale: int) -> int:
        if kind == _SCALAR:
            return int(values[at])
        return int(values[at].stride(axis) * scale if kind == _STRIDE else values[at].shape[axis])

    return lambda values: at_sizes(tuple(size(values, *place) for place in places))
