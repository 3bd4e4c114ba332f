"""A GPU's conversions between number types. The interpreter keeps bfloat16 and float8 as bits, since NumPy has none."""

from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgym.backends.base import UnsupportedError

Handle = Any  # the interpreter's TensorHandle: a NumPy array and a Triton type
_TF32_DROPS = 13  # of float32's 23 bits of mantissa


def _float8_values(mantissa_bits: int, bias: int, beyond_finite: list[float]) -> NDArray[np.float32]:
    """The value of each of a float8 type's 256 codes."""
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    values = (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[128 - len(beyond_finite) :] = beyond_finite
    return np.concatenate((values, -values)).astype(np.float32)


def _fnuz_values(mantissa_bits: int, bias: int) -> NDArray[np.float32]:
    """The same for AMD's `fnuz` types, which have no infinity, and whose one NaN takes the place of -0."""
    values = _float8_values(mantissa_bits, bias, [])
    values[128] = np.nan
    return values


_FLOAT4 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_FLOAT8 = {
    tl.float8e4b8.name: _fnuz_values(3, 8),
    tl.float8e5b16.name: _fnuz_values(2, 16),
    tl.float8e4nv.name: _float8_values(3, 7, [np.nan]),
    tl.float8e5.name: _float8_values(2, 15, [np.inf, np.nan, np.nan, np.nan]),
}


def _values_of(dtype: Any) -> NDArray[np.float32]:
    if dtype.name not in _FLOAT8:
        raise UnsupportedError(f"the simulator has no {dtype.name}")
    return _FLOAT8[dtype.name]


def is_kept_as_bits(dtype: Any) -> bool:
    return bool(dtype.name.startswith(("bf16", "fp8")))


def widen(handle: Handle) -> Handle:
    """Convert bfloat16 and float8 to float32, and leave other types as they are."""
    dtype = handle.dtype.scalar
    if not is_kept_as_bits(dtype):
        return handle
    if dtype.is_bf16():
        return stock.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return stock.TensorHandle(_values_of(dtype)[handle.data], tl.float32)


def to_float(values: NDArray[Any], dtype: Any, toward_zero: bool = False) -> Handle:
    """Round to a floating-point type. Unless `toward_zero`, a value goes to the nearest, and a tie to the even one."""
    if dtype.is_fp8():
        return stock.TensorHandle(_to_float8(values, dtype, toward_zero), dtype)
    if dtype.is_bf16():
        bits = to_float(values, tl.float32, toward_zero).data.view(np.uint32)
        rounded = bits if toward_zero else bits + 0x7FFF + ((bits >> 16) & 1)
        return stock.TensorHandle(np.where(np.isnan(values), 0x7FFF, rounded >> 16).astype(np.uint16), dtype)
    nearest = values.astype(stock._get_np_dtype(dtype))
    if toward_zero:
        nearest = np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.zeros_like(nearest)), nearest)
    return stock.TensorHandle(nearest, dtype)


def _to_float8(values: NDArray[Any], dtype: Any, toward_zero: bool) -> NDArray[np.uint8]:
    """Find each value's code. One that is too large gets the largest finite code, as with `cvt.satfinite`."""
    positive = _values_of(dtype)[:128].astype(np.float64)
    finite, size = positive[np.isfinite(positive)], np.abs(values.astype(np.float64))
    if toward_zero:
        codes = np.searchsorted(positive[~np.isnan(positive)], size, "right") - 1
    else:
        midpoints = (finite[:-1] + finite[1:]) / 2
        below, above = np.searchsorted(midpoints, size, "left"), np.searchsorted(midpoints, size, "right")
        codes = np.where(below % 2, above, below)
    is_fnuz = np.isnan(_values_of(dtype)[128])
    negative = np.signbit(values) & ((codes > 0) | ~is_fnuz)
    return np.where(np.isnan(values), 0x80 if is_fnuz else 0x7F, codes + 128 * negative).astype(np.uint8)


def scaled_rows(operand: Handle, scale: Handle | None, is_float4: bool, packed_along_k: bool) -> NDArray[np.float32]:
    """The values of an operand of `tl.dot_scaled`, whose last axis is K. Each scale covers a run along that axis."""
    if is_float4:  # two to a byte, the first in the low bits
        axis = -1 if packed_along_k else -2
        packed = operand.data.swapaxes(axis, -1)
        codes = np.stack((packed & 15, packed >> 4), axis=-1).reshape(*packed.shape[:-1], -1)
        values = _FLOAT4[codes].swapaxes(axis, -1)
    else:
        values = widen(operand).data.astype(np.float32)
    if scale is None:
        return np.asarray(values)
    if scale.dtype.scalar.is_floating():
        factors = widen(scale).data
    else:  # an exponent alone
        exponents = scale.data.view(np.uint8).astype(np.int32)
        factors = np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127))
    return np.asarray(values * np.repeat(factors, values.shape[-1] // factors.shape[-1], axis=-1), np.float32)


def to_integer(values: NDArray[Any], dtype: Any) -> Handle:
    """Truncate floats as `cvt.rzi` does: a NaN becomes 0, and a value out of range becomes the nearest in range.

    The compiler converts to 8 bits by way of 16, so those types wrap.
    """
    target = stock._get_np_dtype(dtype)
    through = np.dtype(f"{target.kind}{max(target.itemsize, 2)}")
    limits, exact = np.iinfo(through), np.nan_to_num(values.astype(np.float64))
    integers = np.maximum(exact, limits.min).astype(through)
    return stock.TensorHandle(np.where(exact >= limits.max, through.type(limits.max), integers).astype(target), dtype)


def multiply_add(x: NDArray[np.float32], y: NDArray[np.float32], z: NDArray[np.float32]) -> NDArray[np.float32]:
    """`x * y + z`, without rounding the product."""
    return (x.astype(np.float64) * y + z).astype(np.float32)


def to_tf32(values: NDArray[np.float32], nearest: bool = False) -> NDArray[np.float32]:
    """Drop the bits that tensor cores ignore. With `nearest`, round first as `cvt.rna` does: ties go away from zero."""
    bits = values.view(np.uint32)
    if nearest:
        bits = np.where(np.isnan(values), bits, bits + np.uint32(1 << (_TF32_DROPS - 1)))
    return (bits >> _TF32_DROPS << _TF32_DROPS).view(np.float32)


def float32_product(a: NDArray[np.float32], b: NDArray[np.float32], precision: str) -> NDArray[np.float32]:
    """Multiply matrices as a compiled `tl.dot` does, given the name of its `input_precision`.

    `TF32` hands the operands to the tensor cores as they are, which truncates them. The others but `IEEE` split each
    operand into parts, and add up the products of the larger parts, as Triton's pass `F32DotTC` does.
    """
    if precision == "IEEE":
        return a @ b
    if precision == "TF32":
        return to_tf32(a) @ to_tf32(b)
    left, right = _parts(a, precision), _parts(b, precision)
    small = np.sum([x @ y for i, x in enumerate(left) for j, y in enumerate(right) if 0 < i + j < len(left)], axis=0)
    small[np.isnan(small)] = 0  # an infinity leaves NaN in its parts
    return np.asarray(left[0] @ right[0] + small)


def _parts(values: NDArray[np.float32], precision: str) -> list[NDArray[np.float32]]:
    if precision == "TF32x3":
        return [large := to_tf32(values, nearest=True), to_tf32(values - large)]
    parts = []
    for _ in range({"BF16x3": 2, "BF16x6": 3}[precision]):
        parts.append(widen(to_float(values, tl.bfloat16)).data)
        values = values - parts[-1]
    return parts
