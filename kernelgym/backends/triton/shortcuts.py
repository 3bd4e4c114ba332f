"""Caches for Triton's type objects. Without them, half of the interpreter's time goes on building the same few."""

from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

_make_block_type, _make_tensor, _find_numpy_type = tl.block_type.__init__, tl.tensor.__init__, stock._get_np_dtype
_make_handle = stock.TensorHandle.__init__
_block_types: dict[tuple[object, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}
_numpy_types: dict[str, Any] = {}
_item_sizes: dict[str, int] = {}  # that have passed the check of a new handle


def _block_type(self: Any, element_ty: Any, shape: Any) -> None:
    sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
    if not all(type(size) is int for size in sizes):
        _make_block_type(self, element_ty, shape)
    elif known := _block_types.get(key := (element_ty.name, *sizes)):
        vars(self).update(known, element_ty=element_ty)
    else:
        _make_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if known := _tensors.get(type.name):  # a block's name has its shape in it
        vars(self).update(known, handle=handle, type=type, dtype=type.scalar)
    else:
        _make_tensor(self, handle, type)
        _tensors[type.name] = vars(self) | {"handle": None}


def _handle(self: Any, data: Any, dtype: Any, attr: dict[str, Any] | None = None) -> None:
    self.data, self.dtype, self.attr = data, dtype, attr or {}
    if data.itemsize > _item_sizes.get(dtype.name, 0):
        _make_handle(self, data, dtype, self.attr)  # raises if the values are wider than their type
        _item_sizes[dtype.name] = data.itemsize


def _numpy_type(dtype: Any) -> Any:
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = _find_numpy_type(dtype)
    return _numpy_types[dtype.name]


def shortcuts() -> Iterator[tuple[Any, str, Any]]:
    yield tl.block_type, "__init__", _block_type
    yield tl.tensor, "__init__", _tensor
    yield stock.TensorHandle, "__init__", _handle
    yield stock, "_get_np_dtype", _numpy_type
