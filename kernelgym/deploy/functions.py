"""Swaps a kernel in for a plain function, but only for the calls that chosen modules make.

A model may reach a function through an import, a decorator or a registry. So the function object stays, and its code is
replaced with code that asks which module is running.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from kernelgym.deploy.runtime.kernel import Site, dispatch


class _Running(threading.local):
    """The kernels of the module that this thread is running, by the key of the function that they replace."""

    def __init__(self) -> None:
        self.sites: Mapping[str, Sequence[Site]] = {}


_RUNNING = _Running()
_DIVERTED: dict[FunctionType, "Diversion"] = {}


def diverted(namespace: dict[str, Any], name: str) -> FunctionType | None:
    """A Python module's function of this name, if it is diverted already."""
    return next((f for f in _DIVERTED if f.__globals__ is namespace and f.__name__ == name), None)


class Diversion:
    """A function whose calls go through `dispatch`, for as long as any model uses it."""

    def __init__(self, function: FunctionType) -> None:
        self.key, self._function, self._users = f"{function.__module__}.{function.__name__}", function, 0
        self._name = f"_kernelgym_{function.__name__}"
        self._original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        self._original.__kwdefaults__ = function.__kwdefaults__

    @staticmethod
    def of(function: FunctionType) -> "Diversion":
        diversion = _DIVERTED.setdefault(function, Diversion(function))
        if not diversion._users:
            text = f"def {function.__name__}(*args, **kwargs):\n    return {diversion._name}(args, kwargs)"
            exec(text, scratch := dict[str, Any]())
            function.__globals__[diversion._name] = diversion._call
            function.__code__, function.__defaults__ = scratch[function.__name__].__code__, None
            vars(function)["__wrapped__"] = diversion._original  # for those who read its signature or its source
        diversion._users += 1
        return diversion

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            function = self._function
            function.__code__, function.__defaults__ = self._original.__code__, self._original.__defaults__
            del function.__globals__[self._name], vars(function)["__wrapped__"], _DIVERTED[function]

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return dispatch(_RUNNING.sites.get(self.key, ()), self._original, args, kwargs)


def call_with(sites: Mapping[str, Sequence[Site]], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's `forward`, with these kernels in place of their functions."""
    before, _RUNNING.sites = _RUNNING.sites, sites
    try:
        return forward(*args, **kwargs)
    finally:
        _RUNNING.sites = before
