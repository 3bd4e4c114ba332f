"""Finds where a Triton kernel was written, so that an installed library's kernel is not taken for the solution's."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from triton.runtime import JITFunction, KernelInterface

_WRITES = ("store", "atomic_")


@cache
def source_files(function: FunctionType) -> frozenset[Path]:
    """The file of a kernel's function, and that of any whole kernel which it calls.

    A whole kernel reads its own program id and writes to memory. Any other function is a helper, as libdevice's are.
    """
    seen, waiting = {function}, [function]
    while waiting:
        callees = set(_callees(waiting.pop())) - seen
        seen |= callees
        waiting += callees
    return frozenset(Path(f.__code__.co_filename) for f in seen if f is function or _is_whole_kernel(f.__code__))


def _is_whole_kernel(code: CodeType) -> bool:
    return "program_id" in code.co_names and any(name.startswith(_WRITES) for name in code.co_names)


def _callees(function: FunctionType) -> Iterator[FunctionType]:
    """The Triton functions that a function names, directly or as attributes of modules."""
    names, scopes, modules = function.__code__.co_names, [function.__globals__], set[ModuleType]()
    while scopes:
        for value in map(scopes.pop().get, names):
            while isinstance(value, KernelInterface) and not isinstance(value, JITFunction):  # an autotuner's wrapper
                value = getattr(value, "fn", None)
            if isinstance(value, JITFunction):
                yield value.fn
            elif isinstance(value, ModuleType) and value not in modules:
                modules.add(value)
                scopes.append(vars(value))
