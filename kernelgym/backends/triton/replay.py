"""Spares the interpreter Triton's type checking, which takes several times longer than the arithmetic.

What a function of the language asks of the builder depends on its arguments' types and constants, and never on a
tensor's values. So those requests are recorded at the first call, and later calls with that signature repeat them.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

MAX_RECORDINGS = 20_000  # a loop over constants has a new signature in each pass
MAX_FOLDED_LANES = 4096
_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"
_METHODS = (
    *(f"__{side}{operator}__" for operator in _OPERATORS.split() for side in ("", "r")),
    *("__neg__", "__invert__", "__getitem__", "to", "logical_and", "logical_or"),
)
_FUNCTIONS = """
    load store atomic_add atomic_max atomic_min program_id num_programs arange full where maximum minimum clamp dot cast
    broadcast_to expand_dims reshape trans permute abs exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil fma fdiv
"""
_UNCOUNTED = ("get_", "create_splat", "create_make_range")  # with constant operands, these are done only once
_PLAIN = frozenset({int, float, bool, str, type(None)})
_Tensor, _semantic = tl.tensor, stock.interpreter_semantic


class _UnrecordableError(Exception):
    """An argument has no signature."""


@dataclass(frozen=True)
class _Recording:
    """The builder's calls for one signature. They work on a list of the operands, the constants and the results."""

    constants: list[Any]
    calls: list[tuple[Callable[..., Any], list[int]]]  # each with the places of its arguments, and then of its result
    result: int
    fields: dict[str, Any]  # of the tensor that is returned, but for its handle

    def play(self, handles: list[Any]) -> Any:
        values = handles + self.constants
        for method, (*operands, result) in self.calls:
            values[result] = method(*[values[at] for at in operands])
        tensor = object.__new__(_Tensor)
        tensor.__dict__ = {**self.fields, "handle": values[self.result]}
        return tensor


class _Recorder:
    """Stands between the language and the builder during a signature's first call."""

    def __init__(self, builder: Any, handles: list[Any]) -> None:
        self._builder, self._operands = builder, len(handles)
        self._values = list(handles)
        self._varying = set(range(len(handles)))
        self._calls: list[tuple[Callable[..., Any], list[int]]] = []
        self._is_complete = True

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(self._builder, name)):
            return method

        def record(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if isinstance(result, tl.dtype):
                return result
            self._is_complete &= not kwargs
            places = [*map(self._place, args), len(self._values)]
            self._values.append(result)
            constant = name.startswith(_UNCOUNTED) and self._varying.isdisjoint(places)
            if not (constant and isinstance(result, stock.TensorHandle) and result.data.size <= MAX_FOLDED_LANES):
                self._varying.add(places[-1])
                self._calls.append((method, places))
            return result

        return record

    def recording(self, result: Any) -> _Recording | None:
        """What was recorded, or None if the call did anything that a replay would miss."""
        if type(result) is not _Tensor:
            return None
        place = self._place(result.handle)
        values = [None if at in self._varying else value for at, value in enumerate(self._values)]
        fields = vars(result) | {"handle": None}
        return _Recording(values[self._operands :], self._calls, place, fields) if self._is_complete else None

    def _place(self, value: Any) -> int:
        if _is_constant(value):
            self._values.append(value)
            return len(self._values) - 1
        found = next((at for at, known in enumerate(self._values) if known is value), None)
        self._is_complete &= found is not None
        return found or 0


def _is_constant(value: Any) -> bool:
    if isinstance(value, list | tuple | tl.tuple):
        return all(map(_is_constant, value))
    is_enum = hasattr(type(value), "__members__")  # the compiler's are not Python's
    return type(value) in _PLAIN or is_enum or isinstance(value, tl.dtype | tl.constexpr)


def _signature(value: Any) -> tuple[Any, ...]:
    """What tells one constant from another. 1, 1.0 and True are equal in Python, and have three types in Triton."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is tl.constexpr:
        return kind, _signature(value.value)
    if kind is slice:
        return kind, _signature(value.start), _signature(value.stop), _signature(value.step)
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_signature, value)
    if isinstance(value, tl.dtype | Enum) or hasattr(kind, "__members__"):
        return kind, value.name
    raise _UnrecordableError


def is_recording() -> bool:
    return type(_semantic.builder) is _Recorder


class Replays:
    """The recordings of one interpreter."""

    def __init__(self) -> None:
        self._recordings: dict[tuple[Hashable, ...], _Recording | None] = {}

    def clear(self) -> None:
        """Forget all recordings, which hold the builder's options."""
        self._recordings.clear()

    def patches(self, interpreted: list[tuple[Any, str, Any]]) -> Iterator[tuple[Any, str, Any]]:
        """Replace the commonest of the patches that make the language call the interpreter."""
        for owner, name, function in interpreted:
            if name in (_METHODS if owner is _Tensor else _FUNCTIONS.split() if owner in (tl, tl.math) else ()):
                yield owner, name, self._replayed(function)

    def _replayed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        recordings = self._recordings

        def call(*args: Any, **kwargs: Any) -> Any:
            builder = type(_semantic.builder)
            if builder is _Recorder or "_semantic" in kwargs:
                return function(*args, **kwargs)
            parts: list[Any] = [function, builder, *kwargs]
            handles = []
            try:
                for value in (*args, *kwargs.values()) if kwargs else args:
                    if type(value) is _Tensor:
                        parts.append(value.type.name)  # a block's name has its shape in it
                        handles.append(value.handle)
                    else:
                        parts.append(_signature(value))
            except _UnrecordableError:
                return function(*args, **kwargs)
            if recording := recordings.get(key := tuple(parts)):
                return recording.play(handles)
            if key in recordings or len(recordings) >= MAX_RECORDINGS:
                return function(*args, **kwargs)
            result, recordings[key] = _record(function, args, kwargs)
            return result

        return call


def _record(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, _Recording | None]:
    handles = []

    def apart(value: Any) -> Any:
        """Copy a tensor, so that the recording of `x * x` holds for `x * y`."""
        if type(value) is not _Tensor:
            return value
        handles.append(copy.copy(value.handle))
        return _Tensor(handles[-1], value.type)

    args, kwargs = tuple(map(apart, args)), {name: apart(value) for name, value in kwargs.items()}
    builder = _semantic.builder
    _semantic.builder = recorder = _Recorder(builder, handles)
    try:
        result = function(*args, **kwargs)
    finally:
        _semantic.builder = builder
    return result, recorder.recording(result)
