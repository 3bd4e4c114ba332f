"""Reductions and scans in the interpreter.

Triton's own would add up the raw bits of bfloat16, and call a kernel's combining function once for every element.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgym.backends.triton.numerics import is_kept_as_bits, to_float, widen
from kernelgym.backends.triton.rewrite import BlockConditionError

Arrays = list[NDArray[Any]]  # one for each operand, with the axis to combine along first
Combine = Callable[[Arrays, Arrays], Arrays]
_STANDARD = tl.standard
_NUMPY_SCANS = (_STANDARD._sum_combine, _STANDARD._prod_combine)
_NUMPY_REDUCTIONS = (
    *(_STANDARD._sum_combine, _STANDARD._elementwise_max, _STANDARD._elementwise_min),
    *(_STANDARD._argmax_combine_tie_break_left, _STANDARD._argmin_combine_tie_break_left),
)


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """The interpreter's `tl.reduce`."""
    if not isinstance(input, tuple | list | tl.tuple):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, keep_dims = (getattr(value, "value", value) for value in (axis, keep_dims))
    if _numpy_has(combine_fn, _NUMPY_REDUCTIONS, input):
        return _in_numpy(stock.ReduceOps(axis, combine_fn, keep_dims), input)
    combine, rank = _combiner(combine_fn, input), len(input[0].shape)
    arrays = [_data(x).ravel() if axis is None else np.moveaxis(_data(x), axis, 0) for x in input]
    while len(arrays[0]) > 1:
        arrays = combine([array[0::2] for array in arrays], [array[1::2] for array in arrays])
    results = [np.asarray(array[0]) for array in arrays]
    if keep_dims:
        results = [np.expand_dims(result, tuple(range(rank)) if axis is None else axis) for result in results]
    return tuple(_tensor(result, x.dtype) for result, x in zip(results, input, strict=True))


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """The interpreter's `tl.associative_scan`."""
    if not isinstance(input, tuple | list | tl.tuple):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    axis, reverse = (getattr(value, "value", value) for value in (axis, reverse))
    if _numpy_has(combine_fn, _NUMPY_SCANS, input):
        return _in_numpy(stock.ScanOps(axis, combine_fn, reverse), input)
    step = -1 if reverse else 1
    arrays = _scan([np.moveaxis(_data(x), axis, 0)[::step] for x in input], _combiner(combine_fn, input))
    return tuple(_tensor(np.moveaxis(a[::step], 0, axis), x.dtype) for a, x in zip(arrays, input, strict=True))


def _scan(arrays: Arrays, combine: Combine) -> Arrays:
    """Scan the neighbouring pairs, and then fill in between them. A block's length is a power of two."""
    results = [array.copy() for array in arrays]
    if len(arrays[0]) > 1:
        odd = _scan(combine([array[0::2] for array in arrays], [array[1::2] for array in arrays]), combine)
        for result, values in zip(results, odd, strict=True):
            result[1::2] = values
        if len(arrays[0]) > 2:
            even = combine([array[:-1] for array in odd], [array[2::2] for array in arrays])
            for result, values in zip(results, even, strict=True):
                result[2::2] = values
    return results


def _numpy_has(function: Any, known: tuple[Any, ...], operands: Any) -> bool:
    return any(function is other for other in known) and not operands[0].dtype.is_bool()


def _in_numpy(operation: Any, operands: Any) -> tuple[Any, ...]:
    first, *others = operands
    if not is_kept_as_bits(first.dtype):
        return tuple(operation.apply((first, *others)))
    result, *rest = operation.apply((_tensor(widen(first.handle).data, tl.float32), *others))
    rounded = to_float(result.handle.data, first.dtype).data
    return _tensor(rounded if result.type.is_block() else rounded.reshape(()), first.dtype), *rest


def _combiner(function: Any, operands: Any) -> Combine:
    """Make a kernel's combining function, which is written for scalars, work on arrays of any one shape."""
    dtypes = [operand.dtype for operand in operands]

    def call(arrays: Arrays) -> Arrays:
        returned = function(*map(_tensor, arrays, dtypes * 2))
        values = returned if isinstance(returned, tuple | list | tl.tuple) else (returned,)
        return [stock.interpreter_semantic.to_tensor(value).handle.data for value in values]

    def combine(left: Arrays, right: Arrays) -> Arrays:
        shape, count = left[0].shape, left[0].size
        length = 1 << (count - 1).bit_length()
        flat = [np.resize(array, length) for array in (*left, *right)]
        try:
            results = [np.broadcast_to(result, length)[:count] for result in call(flat)]
        except BlockConditionError:
            each = [call([np.asarray(array[at]) for array in flat]) for at in range(count)]
            results = [np.concatenate(column) for column in zip(*each, strict=True)]
        return [result.reshape(shape) for result in results]

    return combine


def _data(tensor: Any) -> NDArray[Any]:
    return np.asarray(tensor.handle.data)


def _tensor(data: NDArray[Any], dtype: Any) -> Any:
    handle = stock.TensorHandle(np.atleast_1d(data), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(data.shape)) if data.ndim else dtype)
