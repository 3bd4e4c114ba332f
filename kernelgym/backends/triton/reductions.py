"""Reductions and scans in the interpreter.

Triton's own would add up the raw bits of bfloat16, and call a kernel's combining function once for every element.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgym.backends.triton import instructions
from kernelgym.backends.triton.numerics import is_kept_as_bits, to_float, widen
from kernelgym.backends.triton.rewrite import BlockConditionError

Arrays = list[NDArray[Any]]  # one for each operand, with the axis to combine along first and the programs second
Combine = Callable[[Arrays, Arrays], Arrays]
_STANDARD = tl.standard
_NUMPY_SCANS: dict[Any, Any] = {_STANDARD._sum_combine.fn: np.cumsum, _STANDARD._prod_combine.fn: np.cumprod}
_NUMPY_REDUCTIONS: dict[Any, tuple[Any, ...]] = {
    _STANDARD._sum_combine.fn: (np.add.reduce,),
    _STANDARD._elementwise_max.fn: (np.fmax.reduce,),
    _STANDARD._elementwise_min.fn: (np.fmin.reduce,),
    _STANDARD._argmax_combine_tie_break_left.fn: (np.max, np.argmax),
    _STANDARD._argmin_combine_tie_break_left.fn: (np.min, np.argmin),
}
_builder = stock.interpreter_builder


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """The interpreter's `tl.reduce`."""
    if not isinstance(input, tuple | list | tl.tuple):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis, keep_dims = (getattr(value, "value", value) for value in (axis, keep_dims))
    arrays, dtypes = [_data(x) for x in input], [x.dtype for x in input]
    rank = arrays[0].ndim - 1
    if axis is None:
        arrays = [array.reshape(len(array), -1) for array in arrays]
    along = 1 if axis is None else axis % rank + 1
    _count(arrays, along, is_scan=False)
    if functions := _in_numpy(combine_fn, _NUMPY_REDUCTIONS, input):
        values, dtypes = _widened(arrays[0], dtypes[0]), [dtypes[0], tl.int32][: len(functions)]
        results = [_narrowed(f(values, axis=along), dtype) for f, dtype in zip(functions, dtypes, strict=True)]
    else:
        combine = _combiner(combine_fn, input)
        arrays = [np.moveaxis(array, along, 0) for array in np.broadcast_arrays(*arrays)]
        while len(arrays[0]) > 1:
            arrays = combine([array[0::2] for array in arrays], [array[1::2] for array in arrays])
        results = [array[0] for array in arrays]
    if keep_dims:
        results = [np.expand_dims(result, tuple(range(1, rank + 1)) if axis is None else along) for result in results]
    return tuple(map(_tensor, results, dtypes))


def associative_scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    """The interpreter's `tl.associative_scan`."""
    if not isinstance(input, tuple | list | tl.tuple):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    axis, reverse = (getattr(value, "value", value) for value in (axis, reverse))
    arrays, dtypes = list(np.broadcast_arrays(*map(_data, input))), [x.dtype for x in input]
    along, step = axis % (arrays[0].ndim - 1) + 1, -1 if reverse else 1
    _count(arrays, along, is_scan=True)
    arrays = [np.moveaxis(array, along, 0)[::step] for array in arrays]
    if function := _in_numpy(combine_fn, _NUMPY_SCANS, input):
        arrays = [_narrowed(function(_widened(arrays[0], dtypes[0]), axis=0), dtypes[0])]
    else:
        arrays = _scan(arrays, _combiner(combine_fn, input))
    return tuple(_tensor(np.moveaxis(a[::step], 0, along), dtype) for a, dtype in zip(arrays, dtypes, strict=True))


def _count(arrays: Arrays, along: int, is_scan: bool) -> None:
    """Count a GPU's instructions. Each thread combines its own lanes, and then those of a warp exchange results."""
    counter, warp, shape = _builder.counter, _builder.gpu.warp_size, arrays[0].shape
    lanes, length = math.prod(shape[1:]), shape[along]
    counter.issue(lanes, floats=len(arrays) * (1 + is_scan))
    if length > 1:
        across = min(length, warp)
        exchanging = lanes // length * (across if along == len(shape) - 1 else 1)
        counter.issue(exchanging, others=instructions.SHUFFLE * len(arrays) * (across.bit_length() - 1))
        counter.issue(1, others=instructions.BARRIER * (counter.threads > warp))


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


def _in_numpy(function: Any, known: dict[Any, Any], operands: Any) -> Any:
    """NumPy's way to do what a combining function does, if it has one."""
    return None if operands[0].dtype.is_bool() else known.get(getattr(function, "fn", None))


def _widened(data: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return np.asarray(widen(stock.TensorHandle(data, dtype)).data)


def _narrowed(data: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return to_float(data, dtype).data if is_kept_as_bits(dtype) else data.astype(stock._get_np_dtype(dtype), copy=False)


def _combiner(function: Any, operands: Any) -> Combine:
    """Make a kernel's combining function, which is written for scalars, work on arrays of any one shape."""
    dtypes = [operand.dtype for operand in operands]

    def call(arrays: Arrays) -> Arrays:
        returned = function(*map(_tensor, arrays, dtypes * 2))
        values = returned if isinstance(returned, tuple | list | tl.tuple) else (returned,)
        results = (_data(stock.interpreter_semantic.to_tensor(value)) for value in values)
        return [result.reshape(len(result), -1) for result in results]

    def combine(left: Arrays, right: Arrays) -> Arrays:
        pairs, programs, *others = left[0].shape
        count = pairs * math.prod(others)
        padded = np.arange(1 << (count - 1).bit_length()) % count
        flat = [array.swapaxes(0, 1).reshape(programs, count)[:, padded] for array in (*left, *right)]
        try:
            results = [np.broadcast_to(result, flat[0].shape)[:, :count] for result in call(flat)]
        except BlockConditionError:
            if _builder.is_batched:
                raise
            each = [call([array[:, at] for array in flat]) for at in range(count)]
            results = [np.concatenate(column, axis=1) for column in zip(*each, strict=True)]
        return [result.reshape(programs, pairs, *others).swapaxes(0, 1) for result in results]

    return combine


def _data(tensor: Any) -> NDArray[Any]:
    """A tensor's values, with a first axis for the programs. A scalar's array has only that axis."""
    data = np.asarray(tensor.handle.data)
    return data if _builder.is_batched or not tensor.type.is_block() else data[None]


def _tensor(data: NDArray[Any], dtype: Any) -> Any:
    shape = list(data.shape[1:])
    handle = stock.TensorHandle(data if _builder.is_batched or not shape else data[0], dtype)
    return tl.tensor(handle, tl.block_type(dtype, shape) if shape else dtype)
