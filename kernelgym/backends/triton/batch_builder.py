"""The interpreter's operations on many programs at once.

Every array has one more axis in front, with an entry for each program, or with one entry if all have the same values.
"""

import math
import re
from typing import Any, NoReturn

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgym.backends.triton.batch_memory import BatchMemory, UnbatchableError
from kernelgym.backends.triton.builder import Builder, is_volatile_load, splat_of
from kernelgym.backends.triton.numerics import Handle

MAX_LANES = 2**21  # of all programs together. A batch is sized from earlier programs, which may have had no such block
# The operations that `Builder` does lane by lane, or with broadcasting over leading axes.
_INHERITED = re.compile(
    r"""create_(
        f?(add|sub|mul)|[fsui]div|[fsu]rem|precise_(divf|sqrt)|fma|umulhi|and|or|xor|shl|[al]shr|[if]cmp[A-Z]+
        |(min|max)(si|ui|imumf|numf)|clampf|select|[fi]abs|cos|sin|exp2?|log2?|r?sqrt|erf|floor|ceil|extern_elementwise
        |[su]i_to_fp|fp_(to_(si|ui|fp)|ext|trunc)|int_cast|bitcast|addptr|int_to_ptr|ptr_to_int
        |dot|get_num_programs|assert|assume|barrier
    )""",
    re.VERBOSE,
)


class BatchBuilder(Builder):
    """A builder for programs that take the same path. It raises `UnbatchableError` at an operation that it lacks."""

    is_batched = True
    batch: BatchMemory
    indices: NDArray[np.int32]  # each program's place in the grid

    def lanes(self, data: NDArray[Any]) -> int:
        return data.size // len(data)

    def scalar(self, handle: Handle) -> Any:
        values = handle.data.ravel()
        if len(values) > 1 and (differs := values != values[0]).any():
            raise UnbatchableError(agreeing=int(differs.argmax()))
        return values[0].item()

    def create_get_program_id(self, axis: int) -> Handle:
        ids = self.indices[:, axis]
        return stock.TensorHandle(ids[:1] if (ids == ids[0]).all() else ids, tl.int32)

    def create_make_range(self, *args: Any) -> Handle:
        return stock.TensorHandle(super().create_make_range(*args).data[None], tl.int32)

    def create_splat(self, block: Any, value: Handle) -> Handle:
        data = np.empty(self._shape(value, block.shape), stock._get_np_dtype(value.dtype))
        data.reshape(len(data), -1)[:] = value.data[:, None]
        return splat_of(value, data)

    def create_broadcast(self, value: Handle, shape: Any) -> Handle:
        return stock.TensorHandle(np.broadcast_to(value.data, self._shape(value, shape)), value.dtype.scalar)

    def create_expand_dims(self, value: Handle, axis: int) -> Handle:
        return stock.TensorHandle(np.expand_dims(value.data, axis + (axis >= 0)), value.dtype.scalar)

    def create_reshape(self, value: Handle, shape: Any, _may_reorder: bool) -> Handle:
        return stock.TensorHandle(value.data.reshape(self._shape(value, shape)), value.dtype.scalar)

    def create_trans(self, value: Handle, order: Any) -> Handle:
        return stock.TensorHandle(value.data.transpose(0, *(axis + 1 for axis in order)), value.dtype.scalar)

    def create_load(self, pointers: Handle, *args: Any) -> Handle:
        return self.create_masked_load(pointers, None, None, *args)

    def create_masked_load(
        self, pointers: Handle, mask: Handle, other: Handle, cache_modifier: Any, eviction_policy: Any, is_volatile: Any
    ) -> Handle:
        if is_volatile_load(cache_modifier, is_volatile):
            raise UnbatchableError(ever=True)
        dtype = pointers.get_element_ty()
        self.counter.follows_values |= not dtype.is_floating()
        kind = stock._get_np_dtype(dtype)
        values = self.batch.load(pointers.data, _data(mask), np.zeros(1, kind) if other is None else other.data)
        return stock.TensorHandle(values.view(kind), dtype)

    def create_store(self, pointers: Handle, value: Handle, *_: Any) -> None:
        self.batch.store(pointers.data, None, value.data)

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Handle, *args: Any) -> None:
        self.batch.store(pointers.data, mask.data, value.data)

    def _shape(self, value: Handle, block: Any) -> tuple[int, ...]:
        shape = tuple(map(int, block))
        if len(self.indices) * math.prod(shape) > MAX_LANES:
            raise UnbatchableError
        return len(value.data), *shape


def _data(handle: Handle) -> Any:
    return None if handle is None else handle.data


def _refuse(*_: object, **__: object) -> NoReturn:
    raise UnbatchableError(ever=True)


for _name in dir(Builder):
    if _name.startswith("create_") and _name not in vars(BatchBuilder) and not _INHERITED.fullmatch(_name):
        setattr(BatchBuilder, _name, _refuse)
