"""The CuTe DSL backend. That library's private API is used here and nowhere else."""

import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cutlass
import torch
from cutlass._mlir import ir
from cutlass.base_dsl.common import DSLBaseError, DSLCudaRuntimeError
from cutlass.base_dsl.compiler import Compiler
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.base_dsl.jit_executor import JitCompiledFunction, JitExecutor
from cutlass.cute import runtime
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.cutlass_dsl.cuda_jit_executor import CudaDialectJitCompiledFunction
from cutlass.cutlass_dsl.cutlass import KernelLauncher
from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunction, TVMFFIJitCompiledFunctionWithKwargs
from cutlass.utils import HardwareInfo

from kernelgym.backends.base import BuildFailure, Mode, Observer, UnsupportedError
from kernelgym.backends.dsl.dlpack import WithoutMemory
from kernelgym.backends.dsl.errors import causes, is_missing_from, lacks_gpu, passed_through, shortened
from kernelgym.backends.dsl.native import NativeBackend, cached_build, kernels_in
from kernelgym.devices.gpus import Gpu
from kernelgym.runner.dispatch import unobserved
from kernelgym.runner.scratch import SOURCE_FILE

_PACKAGE = Path(cutlass.__file__).parent
_COMPILER = tuple(_PACKAGE / name for name in ("base_dsl/dsl.py", "base_dsl/compiler.py", "cute/runtime.py"))
_FFI_PROGRAMS = (TVMFFIJitCompiledFunction, TVMFFIJitCompiledFunctionWithKwargs)
_FATBIN = b"\x50\xed\x55\xba"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MAX_DEPTH = 4  # of the objects in which a program's arguments may hold tensors
_stock_generate, _stock_compile, _stock_lower = BaseDSL.generate_mlir, BaseDSL.compile_and_cache, Compiler.compile
_stock_kernel_launch, _stock_tensor = KernelLauncher.launch, runtime._Tensor.__init__


@dataclass
class _Program:
    """A `@cute.jit` function that Python calls, with the kernels that it launches."""

    name: str
    arguments: object
    kernels: dict[str, Path] = field(default_factory=dict)  # the file of each, by the name in its binary


class _ThreadState(threading.local):
    """What the current thread is in the middle of."""

    tracing: _Program | None = None
    launching = False


class CuteBackend(NativeBackend):
    """The backend for CuTe DSL, which brings its own compiler."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = _ThreadState()

    def warm(self) -> None:
        CuTeDSL._get_dsl().get_version()  # a hash of the library's files, which each compilation asks for

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().install(mode, gpu, observer, building)
        settings = CuTeDSL._get_dsl().envar
        os.environ["CUTE_DSL_ARCH"] = settings.arch = f"sm_{gpu.arch}{'a' * (gpu.arch >= 90)}"
        settings.disable_file_caching, settings.dump_dir = True, os.environ["TMPDIR"]
        BaseDSL.generate_mlir = lambda *args, **kwargs: self._trace(*args, **kwargs)
        BaseDSL.compile_and_cache = lambda *args, **kwargs: self._compile(*args, **kwargs)
        Compiler.compile = lambda *args, **kwargs: self._lower(*args, **kwargs)
        KernelLauncher.launch = lambda *args, **kwargs: self._trace_kernel(*args, **kwargs)
        runtime._Tensor.__init__ = _wrap_tensor
        if self._runs:
            for kind in (JitCompiledFunction, JitExecutor, *_FFI_PROGRAMS):
                kind.__call__ = self._observed(kind.__call__, direct=False)
            JitCompiledFunction.run_compiled_program = self._observed(JitCompiledFunction.run_compiled_program, True)
            CudaDialectJitCompiledFunction.to = _keeping_program(CudaDialectJitCompiledFunction.to)
        else:
            JitCompiledFunction.run_compiled_program = lambda *_: None  # its arguments have been checked by then
            CudaDialectJitCompiledFunction.to = lambda compiled, device=None: compiled
            for kind in _FFI_PROGRAMS:
                kind.__call__ = lambda *_, **__: None
            HardwareInfo.__init__ = _refuse_driver

    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        chain = causes(error)
        at_launch = passed_through(error, _PACKAGE / "base_dsl/jit_executor.py")
        needs_gpu = lacks_gpu(error) or any(isinstance(e, UnsupportedError | DSLCudaRuntimeError) for e in chain)
        if at_launch or needs_gpu or not (passed_through(error, *_COMPILER) or is_missing_from(error, "cutlass")):
            return None
        own = [e.line for e in chain if isinstance(e, DSLBaseError) and Path(e.filename or "").name == SOURCE_FILE]
        return BuildFailure(shortened(_message(error)), own[-1] if own else None)

    def _trace(self, dsl: Any, function: Any, name: str, attributes: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace and compile a `@cute.jit` function. Unless `cute.compile` asked for that, it is then called."""
        outer, self._thread.tracing = self._thread.tracing, _Program(function.__name__, args[:2])
        try:
            return _stock_generate(dsl, function, name, attributes, *args, **kwargs)
        finally:
            self._thread.tracing = outer

    def _trace_kernel(self, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        result = _stock_kernel_launch(launcher, *args, **kwargs)
        if program := self._thread.tracing:
            program.kernels[launcher._launch_name] = Path(launcher.funcBody.__code__.co_filename)
        return result

    def _compile(self, dsl: Any, *args: Any, **kwargs: Any) -> Any:
        *first, no_engine, kind = args
        program = self._thread.tracing
        files = frozenset(program.kernels.values() if program else ())
        with self._building():
            compiled = _stock_compile(dsl, *first, no_engine or not self._runs, kind, **kwargs)
            for binary in _binaries(compiled.ir_module):
                self._note_built(kernels_in(binary), files)
        compiled._kernelgym_program = program and replace(program, arguments=None)
        return compiled

    def _lower(self, compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
        """Lower a traced program to machine code. `cute.compile` keeps nothing on disk, so the build cache does."""
        hook, compiler._post_compile_hook = compiler._post_compile_hook, None

        def build() -> bytes:
            _stock_lower(compiler, module, pipeline, *args, **kwargs).operation.write_bytecode(data := io.BytesIO())
            return data.getvalue()

        try:
            inputs = repr((module.operation.get_asm(), pipeline, cutlass.__version__))
            lowered = ir.Module.parse(cached_build(inputs, "program.mlirbc", build))
        finally:
            compiler._post_compile_hook = hook
        if hook:
            hook(lowered)
        return lowered

    def _observed(self, stock: Callable[..., Any], direct: bool) -> Callable[..., Any]:
        """Wrap a way to run a program. A `direct` one gets raw pointers, and has the traced function's arguments."""

        def call(compiled: Any, *args: Any, **kwargs: Any) -> Any:
            thread, program, result = self._thread, getattr(compiled, "_kernelgym_program", None), None
            if thread.launching or not (program and program.kernels):  # host code alone is no GPU kernel
                return stock(compiled, *args, **kwargs)

            def run() -> None:
                nonlocal result
                thread.launching = True
                try:
                    result = stock(compiled, *args, **kwargs)
                finally:
                    thread.launching = False

            arguments = thread.tracing.arguments if direct and thread.tracing else (args, kwargs)
            self._launch(program.name, frozenset(program.kernels.values()), self._tensors_in(arguments), run)
            return result

        return call

    def _tensors_in(self, value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
        """The tensors that a program's arguments hold, or point into."""
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) is runtime._Tensor:
            source = value._kernelgym_source
            yield from self._tensors_in(source if isinstance(source, torch.Tensor) else value.data_ptr)
        elif type(value) is runtime._Pointer or type(value) is int:
            address = getattr(value, "_pointer", value)
            for storage in self._observer.storages():
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    yield torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        elif depth <= _MAX_DEPTH and not isinstance(value, type):
            members = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
            for member in members.values() if isinstance(members, dict) else members:
                yield from self._tensors_in(member, depth + 1)


def _wrap_tensor(wrapper: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
    """Make the tensor that `from_dlpack` returns, which would otherwise not know where it came from."""
    with unobserved():
        lacks_memory = isinstance(tensor, torch.Tensor) and not tensor.is_cuda and not torch.cuda.is_initialized()
        exported = tensor
        if lacks_memory:  # TVM's FFI takes a tensor that needs a gradient, which `__dlpack__` refuses
            exported = WithoutMemory(tensor.detach() if kwargs.get("enable_tvm_ffi") else tensor)
        _stock_tensor(wrapper, exported, *args, **kwargs)
    wrapper._kernelgym_source = tensor


def _keeping_program(stock: Callable[..., Any]) -> Callable[..., Any]:
    def to(compiled: Any, device: Any = None) -> Any:
        executor = stock(compiled, device)
        executor._kernelgym_program = getattr(compiled, "_kernelgym_program", None)
        return executor

    return to


def _refuse_driver(*_: object, **__: object) -> None:
    raise UnsupportedError("HardwareInfo asks the GPU's driver, and there is none here")


def _binaries(module: Any) -> list[bytes]:
    """The machine code in a lowered program, which holds it as string constants."""
    texts = []
    for operation in module.body.operations:
        if "value" in operation.attributes and isinstance(value := operation.attributes["value"], ir.StringAttr):
            texts.append(value.value_bytes)
    return [text for text in texts if text.startswith(_FATBIN)]


def _message(error: BaseException) -> str:
    """An error's own words, without the banners, stack and quoted source that the library puts around them."""
    if not isinstance(error, DSLBaseError):
        return f"{type(error).__name__}: {_COLOUR.sub('', str(error))}"
    words = _COLOUR.sub("", error.message)
    if error.cause and str(error.cause) not in words:
        return f"{words}\n{_message(error.cause)}"
    advice = [error.suggestion] if isinstance(error.suggestion, str) else list(error.suggestion or ())
    return "\n".join((words, *advice[:1]))
