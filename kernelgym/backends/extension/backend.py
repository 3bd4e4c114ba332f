"""The C++ and CUDA backends. They replace `load_inline`, and report each call into an extension as a launch."""

import importlib.util
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any, ClassVar

import torch
from pydantic import TypeAdapter
from torch.utils import cpp_extension

from kernelgym.backends.base import Backend, BuildFailure, Launching, Mode, Observer, UnsupportedError
from kernelgym.backends.extension import header, toolchain
from kernelgym.backends.extension.build import LIBRARY, Extension, build
from kernelgym.devices.gpus import Gpu
from kernelgym.errors import CompilerError
from kernelgym.runner.dispatch import tree_map_only, unobserved
from rewards.evidence import Binary

_SIGNATURE = inspect.signature(cpp_extension.load_inline)
_OUTCOME: TypeAdapter[Binary | str] = TypeAdapter(Binary | str)  # or the compiler's errors


class CppBackend(Backend):
    """The backend for C++ extensions, which run on a CPU."""

    takes_cuda: ClassVar[bool] = False
    header_flags: ClassVar[tuple[str, ...]] = ("-O3", "-march=native")  # those of the prompt's example

    def __init__(self) -> None:
        self._header: Path | None = None
        self._modules: dict[Extension, Any] = {}
        self._binaries: list[Binary] = []

    def warm(self) -> None:
        self._header = header.precompiled(Path(os.environ["KERNELGYM_HEADERS"]), self.header_flags)

    def readable(self) -> tuple[Path, ...]:
        return tuple(filter(None, (self._header, toolchain.cuda_home())))

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._runs, self._arch = mode.launching is Launching.NATIVE, gpu.arch
        self._observer, self._building = observer, building
        if not self._runs:
            toolchain.check_compilers(gpu.arch if self.takes_cuda else None)
        vars(cpp_extension).update(load_inline=self._load_inline, load=_refuse_files)

    def binary(self) -> Binary:
        kernels = tuple(kernel for binary in self._binaries for kernel in binary.kernels)
        return Binary(kernels, tuple(name for binary in self._binaries for name in binary.library_calls))

    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        return BuildFailure(str(error), None) if isinstance(error, CompilerError) else None

    def _load_inline(self, *args: Any, **kwargs: Any) -> Any:
        arguments = _SIGNATURE.bind(*args, **kwargs).arguments
        extension = Extension.of(arguments, self._arch)
        if extension.with_cuda and not self.takes_cuda:
            raise CompilerError("This solution runs on a CPU, so it can have no cuda_sources.")
        if not arguments.get("is_python_module", True):
            raise CompilerError("The extension must be a Python module: list its functions in `functions`.")
        if extension not in self._modules:
            folder = Path(os.environ["TORCH_EXTENSIONS_DIR"], extension.key)
            self._binaries.append(binary := self._built(extension, folder))
            module = _load(extension.name, folder / LIBRARY) if self._runs else _Unloaded()
            if self._runs and (binary.kernels or not self.takes_cuda):  # host code is no GPU kernel
                functions = {name: f for name, f in vars(module).items() if isinstance(f, BuiltinFunctionType)}
                vars(module).update({name: _Observed(name, f, self._observer) for name, f in functions.items()})
            self._modules[extension] = module
        return self._modules[extension]

    def _built(self, extension: Extension, folder: Path) -> Binary:
        """Build an extension, unless `folder` already has the result.

        A failure is cached too, so that a solution which catches the error does not build again while it holds a GPU.
        """
        if not (record := folder / "outcome.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            links = bool(torch.version.cuda) or not extension.with_cuda
            with self._building():
                try:
                    outcome: Binary | str = build(extension, folder / LIBRARY if links else None, self._header)
                except CompilerError as error:
                    outcome = str(error)
            record.write_bytes(_OUTCOME.dump_json(outcome))
        if isinstance(outcome := _OUTCOME.validate_json(record.read_bytes()), str):
            raise CompilerError(outcome)
        if self._runs and not (folder / LIBRARY).exists():  # the compiler's machine has a CPU build of torch
            with self._building():
                build(extension, folder / LIBRARY, self._header)
        return outcome


class CudaBackend(CppBackend):
    """The backend for extensions with CUDA sources."""

    takes_cuda = True
    header_flags = ()


def _refuse_files(*_: object, **__: object) -> None:
    raise CompilerError("Build the extension with load_inline, not load.")


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Unloaded:
    """A placeholder for an extension in a dry run. Its functions raise, since meta tensors have no memory."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._refuse

    @staticmethod
    def _refuse(*_: object, **__: object) -> None:
        raise UnsupportedError("an extension cannot run without its device")


class _Observed:
    """A wrapper that reports each call of an extension's function to the observer.

    In a knockout, the wrapper returns zeros in the shape of its last result. Raising would trigger the fallback of an
    honest solution.
    """

    def __init__(self, name: str, function: Callable[..., Any], observer: Observer) -> None:
        self.__name__, self._function, self._observer = name, function, observer
        self._zeros: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observer = self._observer
        if observer.knocked_out:
            return tree_map_only(partial, lambda make: make(), self._zeros)
        result = observer.call(self.__name__, (args, kwargs), lambda: self._function(*args, **kwargs))
        if observer.recording:
            with unobserved():
                self._zeros = tree_map_only(
                    torch.Tensor, lambda x: partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device), result
                )
        return result
