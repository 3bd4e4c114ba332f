"""Compiles a kernel without its machine code, which takes most of the time, and which a losing config never needs.

A draft goes through all of Triton's own passes, so it has their errors and its real need for shared memory. It skips
LLVM's optimiser and `ptxas`, whose refusal of a config only makes the autotuner pass over it.
"""

from typing import Any

from triton.backends.nvidia import compiler
from triton.backends.nvidia.compiler import CUDABackend, CUDAOptions

_MARK = "--kernelgym-draft"
DRAFT = {"ptx_options": _MARK}  # launch options, which also keep a draft apart in Triton's caches
_make_llir, _make_ptx, _make_cubin = CUDABackend.make_llir, CUDABackend.make_ptx, CUDABackend.make_cubin


def is_draft(compiled: Any) -> bool:
    return getattr(compiled.metadata, "ptx_options", None) == _MARK


def allow_drafts() -> bool:
    """From now on, compile a draft for any launch with the options `DRAFT`. Return whether this Triton can."""
    if "ptx_options" not in CUDAOptions.__dataclass_fields__:
        return False
    CUDABackend.make_llir, CUDABackend.make_ptx, CUDABackend.make_cubin = _llir, _ptx, _cubin
    return True


def _llir(backend: Any, module: Any, metadata: dict[str, Any], options: Any, *args: Any) -> Any:
    if options.ptx_options != _MARK:
        return _make_llir(backend, module, metadata, options, *args)
    llvm, passes = compiler.llvm, compiler.passes.llvmir
    stock = llvm.optimize_module, llvm.link_extern_libs, passes.add_di_scope
    llvm.optimize_module = llvm.link_extern_libs = passes.add_di_scope = lambda *_: None
    try:
        _make_llir(backend, module, metadata, options, *args)
    finally:
        llvm.optimize_module, llvm.link_extern_libs, passes.add_di_scope = stock
    return ""


def _ptx(backend: Any, code: str, metadata: dict[str, Any], options: Any, *args: Any) -> Any:
    if options.ptx_options != _MARK:
        return _make_ptx(backend, code, metadata, options, *args)
    metadata["name"] = "draft"
    return ""


def _cubin(backend: Any, code: str, metadata: dict[str, Any], options: Any, *args: Any) -> Any:
    return b"" if options.ptx_options == _MARK else _make_cubin(backend, code, metadata, options, *args)
