"""Quick results for the commonest operators on meta tensors. PyTorch takes up to a millisecond for each, in Python.

Shrinking a task calls its model at hundreds of sizes. Any call that is not plainly valid is left to PyTorch.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

META = torch.device("meta")
REMEMBERED_CALLS = 2**14
_aten = torch.ops.aten
_FILLS = (_aten.uniform_.default, _aten.normal_.default, _aten.fill_.Scalar, _aten.zero_.default)
_CONSTANTS = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_NOT_BY_LANE = ("_to_copy", "copy_", "clone")


class _Spec(NamedTuple):
    """All that there is to a meta tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


class _UnusualError(Exception):
    """The call has something that a `_Spec` or a constant does not describe."""


def run_on_meta(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return what `func(*args, **kwargs)` does, for an operator whose tensors are all on the meta device."""
    if rule := _rule(func):
        try:
            return rule(func, args, kwargs)
        except _UnusualError:
            pass
    return func(*args, **kwargs)


@cache
def _rule(func: Any) -> Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None:
    schema = func._schema
    if func.namespace != "aten" or func.is_view:
        return None
    if func is _aten.native_batch_norm.default:
        return _batch_norm
    written = [at for at, argument in enumerate(schema.arguments) if argument.alias_info]
    if func in _FILLS or (written == [0] and torch.Tag.pointwise in func.tags):
        return _in_place
    if written or not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        return None
    by_lane = torch.Tag.pointwise in func.tags and len(schema.returns) == 1
    return _pointwise if by_lane and func.overloadpacket.__name__ not in _NOT_BY_LANE else _remembered


def _remembered(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    specs = _results(func, _described(args), _described(tuple(kwargs.items())), torch.get_default_dtype())
    if specs is None:
        raise _UnusualError
    return specs.empty() if isinstance(specs, _Spec) else tuple(spec.empty() for spec in specs)


def _pointwise(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With operands in the usual layout, the result's type does not depend on their sizes."""
    if (shape := _broadcast(args)) is None:
        return _remembered(func, args, kwargs)
    return torch.empty(shape, dtype=_on_stand_ins(func, args, kwargs).dtype, device=META)


def _in_place(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if _broadcast(args) != args[0].shape:
        raise _UnusualError
    _on_stand_ins(func, args, kwargs)
    return args[0]


def _batch_norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x, vectors, trains = args[0], [vector for vector in args[1:5] if vector is not None], args[5]
    fits = x.dim() > 1 and all(vector.shape == x.shape[1:2] and vector.dtype == x.dtype for vector in vectors)
    if trains or not (fits and len(vectors) == 4 and x.dtype == torch.float32 and _broadcast([x]) is not None):
        raise _UnusualError
    _described(args)
    return tuple(torch.empty(shape, dtype=x.dtype, device=META) for shape in (x.shape, x.shape[1:2], x.shape[1:2]))


def _broadcast(args: Sequence[Any]) -> tuple[int, ...] | None:
    """The shape to which the tensors broadcast, or None unless they do, and all are dense, in order and not empty."""
    shape: list[int] = []  # from the last axis
    for x in (arg for arg in args if isinstance(arg, torch.Tensor)):
        expected = 1
        for axis, (length, stride) in enumerate(zip(x.shape[::-1], _spec(x).strides[::-1], strict=True)):
            if axis == len(shape):
                shape.append(1)
            if not length or stride != expected or (length != shape[axis] and 1 not in (length, shape[axis])):
                return None
            shape[axis], expected = max(shape[axis], length), expected * length
    return tuple(shape[::-1])


def _on_stand_ins(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Spec:
    """The result for tensors of one element, which have the operands' types and count as scalars if those do."""
    if any(isinstance(value, torch.Tensor) for value in kwargs.values()):
        raise _UnusualError
    small = tuple(
        _Spec((1,) * bool(x.dim()), (1,) * bool(x.dim()), x.dtype) if isinstance(x, torch.Tensor) else _described(x)
        for x in args
    )
    spec = _results(func, (tuple, small), _described(tuple(kwargs.items())), torch.get_default_dtype())
    if not isinstance(spec, _Spec):
        raise _UnusualError
    return spec


@lru_cache(REMEMBERED_CALLS)
def _results(func: Any, args: Hashable, kwargs: Hashable, _default: torch.dtype) -> _Spec | tuple[_Spec, ...] | None:
    """Call an operator on new tensors. Return None if it fails, or returns anything but storages of its own."""
    operands = _made(args)
    try:
        result = func(*operands, **dict(_made(kwargs)))
        results = (result,) if isinstance(result, torch.Tensor) else result
        specs = tuple(map(_spec, results))
    except Exception:  # noqa: BLE001 - the caller repeats the call on the real operands, for the error's own words
        return None
    given = {x.untyped_storage() for x in operands if isinstance(x, torch.Tensor)}
    for x, spec in zip(results, specs, strict=True) if not func._schema.is_mutable else ():
        storage = x.untyped_storage()
        if storage in given or x.storage_offset() or storage.nbytes() != spec.empty().untyped_storage().nbytes():
            return None
        given.add(storage)
    return specs[0] if isinstance(result, torch.Tensor) else specs


def _spec(x: Any) -> _Spec:
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_meta or x.layout != torch.strided:
        raise _UnusualError
    if x.is_complex() or x.is_neg() or x.is_nested:
        raise _UnusualError
    return _Spec(tuple(x.shape), x.stride(), x.dtype)


def _described(value: Any) -> tuple[Any, ...]:
    """A key for an argument. It has a constant's type, since 1 and 1.0 are equal but give other results."""
    if isinstance(value, torch.Tensor):
        return _spec(value)
    if isinstance(value, list | tuple):
        return list if isinstance(value, list) else tuple, tuple(map(_described, value))
    if type(value) in _CONSTANTS:
        return type(value), value
    raise _UnusualError


def _made(key: Any) -> Any:
    if isinstance(key, _Spec):
        return key.empty()
    kind, value = key
    return kind(map(_made, value)) if kind in (list, tuple) else value
