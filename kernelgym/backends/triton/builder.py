"""The interpreter's operations, with what Triton's own lack: bounds checks, work counts, bfloat16 and libdevice."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.memory import Memory
from kernelgym.runner.dispatch import unobserved

Handle = Any  # the interpreter's TensorHandle: a NumPy array and a Triton type
SPECIAL_FUNCTION_FLOPS = 8  # exp, sin and the like run at an eighth of the rate of a multiplication
DIVISION_OPS = 20  # a GPU has no instruction to divide integers

# libdevice's names, where torch and torch.special lack them or mean something else by them.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "fabs": torch.abs,
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: torch.copysign(torch.floor(x.abs() + 0.5), x),
    "powi": torch.pow,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: torch.copysign(x.abs() ** (1 / 3), x),
    "rcbrt": lambda x: torch.copysign(x.abs() ** (-1 / 3), x),
    "sinpi": lambda x: torch.sin(torch.pi * x),
    "cospi": lambda x: torch.cos(torch.pi * x),
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
    "saturate": lambda x: x.clamp(0, 1),
    "finite": torch.isfinite,
    "fma": lambda x, y, z: x * y + z,
    "fdivide": torch.div,
    "rcp": torch.reciprocal,
    "remainder": lambda x, y: x - y * torch.round(x / y),
}


def _libdevice_function(symbol: str) -> Callable[..., Any]:
    """Find the torch function for a libdevice symbol: `__nv_tanhf` is `tanh`, and `__nv_fdiv_rn` is `div`."""
    name = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    for candidate in (name, re.sub("[fd]$", "", name), re.sub("^[fd]", "", name)):
        for table in (_LIBDEVICE, vars(torch), vars(torch.special)):
            if callable(function := table.get(candidate)):
                return function
    raise UnsupportedError(f"the simulator has no libdevice function {symbol}")


def _widen(handle: Handle) -> Handle:
    """Convert bfloat16 to float32. NumPy has no bfloat16, so the interpreter keeps its bits in uint16."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return stock.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(handle: Handle, dtype: Any) -> Handle:
    if dtype.scalar != tl.bfloat16 or handle.data.dtype == bool:
        return handle
    bits = handle.data.astype(np.float32).view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return stock.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _distinct_lanes(lhs: Any, rhs: Any) -> int:
    """Count the lanes for which a GPU really does an integer operation.

    A block's indices mostly vary along one axis each, and the compiler computes each index only once.
    """
    return int(lhs.size if lhs.ndim < 2 or (all(lhs.strides) and all(rhs.strides)) else sum(lhs.shape))


def in_float32(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Make Triton's reductions and scans work in float32. On bfloat16 they would add up the raw bits."""

    def convert(tensor: Any, dtype: Any) -> Any:
        return stock.interpreter_semantic.cast(tensor, dtype)

    def applied(operation: Any, values: Any) -> Any:
        if not isinstance(values, tuple) or values[0].dtype != tl.bfloat16:
            return apply(operation, values)
        first, *rest = apply(operation, (convert(values[0], tl.float32), *values[1:]))
        return convert(first, tl.bfloat16), *rest

    return applied


class Builder(stock.InterpreterBuilder):  # type: ignore[misc]
    """The object that does each instruction of an interpreted kernel. It also counts work and checks addresses."""

    counter: WorkCounter
    memory: Memory

    def _allowed(self, pointers: Handle, mask: Handle, *, store: bool) -> Handle:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        self.counter.follows_values |= not (store or pointers.get_element_ty().is_floating())
        lanes = np.ones(pointers.data.shape, bool) if mask is None else mask.data
        return stock.TensorHandle(self.memory.access(pointers.data, lanes, size, store=store), tl.int1)

    def create_masked_load(self, pointers: Handle, mask: Handle, *args: Any, **kwargs: Any) -> Handle:
        return super().create_masked_load(pointers, self._allowed(pointers, mask, store=False), *args, **kwargs)

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Handle, *args: Any) -> Handle:
        return super().create_masked_store(pointers, value, self._allowed(pointers, mask, store=True), *args)

    def create_atomic_rmw(self, operation: Any, pointers: Handle, value: Handle, mask: Handle, *args: Any) -> Handle:
        if value.dtype.scalar == tl.bfloat16:
            raise UnsupportedError("the simulator has no atomics on bfloat16")
        allowed = self._allowed(pointers, self._allowed(pointers, mask, store=True), store=False)
        return super().create_atomic_rmw(operation, pointers, value, allowed, *args)

    def create_atomic_cas(self, pointers: Handle, *args: Any) -> Handle:
        if not self._allowed(pointers, None, store=True).data.all():
            raise UnsupportedError("the simulator cannot compare and swap outside a tensor")
        return super().create_atomic_cas(pointers, *args)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Any) -> Handle:
        if lhs.data.dtype == bool or not lhs.dtype.scalar.is_floating():
            self.counter.step(lhs.data.size, integer_ops=_distinct_lanes(lhs.data, rhs.data))
            return super().binary_op(lhs, rhs, op)
        self.counter.step(lhs.data.size, flops=lhs.data.size)
        return _narrow(super().binary_op(_widen(lhs), _widen(rhs), op), lhs.dtype)

    def unary_op(self, value: Handle, op: Any) -> Handle:
        self.counter.step(value.data.size, flops=SPECIAL_FUNCTION_FLOPS * value.data.size)
        return _narrow(super().unary_op(_widen(value), op), value.dtype)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        self.counter.step(z.data.size, flops=2 * z.data.size)
        return _narrow(super().create_fma(_widen(x), _widen(y), _widen(z)), z.dtype)

    def create_idiv(self, lhs: Handle, rhs: Handle) -> Handle:
        self.counter.step(lhs.data.size, integer_ops=DIVISION_OPS * lhs.data.size)
        return super().create_idiv(lhs, rhs)

    def create_maxnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmax)  # the GPU's instruction ignores a NaN

    def create_minnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_erf(self, value: Handle) -> Handle:
        return self.create_extern_elementwise("", "", "__nv_erf", [value], value.dtype, True)

    def get_bf16(self, value: float) -> Handle:
        return _narrow(self.get_fp32(value), tl.bfloat16)

    def cast_impl(self, source: Handle, dtype: Any) -> Handle:
        self.counter.follows_values |= source.dtype.scalar.is_floating() and dtype.scalar.is_int()
        return (
            _narrow(_widen(source), dtype) if dtype.scalar == tl.bfloat16 else super().cast_impl(_widen(source), dtype)
        )

    def create_dot(self, a: Handle, b: Handle, accumulator: Handle, precision: Any, *args: Any) -> Handle:
        flops = 2 * a.data.size * b.data.shape[-1]
        bits = a.dtype.scalar.primitive_bitwidth
        if bits < 32:
            self.counter.step(a.data.size, tensor_flops=flops * bits // 32)
        elif bits == 32 and precision.name != "IEEE":
            self.counter.step(a.data.size, tensor_flops=flops * (1 if precision.name == "TF32" else 3))
        else:
            self.counter.step(a.data.size, flops=flops)
        return super().create_dot(_widen(a), _widen(b), accumulator, precision, *args)

    def create_extern_elementwise(
        self, _library: str, _path: str, symbol: str, args: list[Handle], dtype: Any, _pure: bool
    ) -> Handle:
        # These tensors are the simulator's, not the solution's: no tracer may see them.
        with unobserved():
            result = _libdevice_function(symbol)(*(torch.from_numpy(np.array(arg.data)) for arg in args)).numpy()
        self.counter.step(result.size, flops=SPECIAL_FUNCTION_FLOPS * result.size)
        return stock.TensorHandle(result.astype(stock._get_np_dtype(dtype.scalar)), dtype.scalar)

    def create_inline_asm(self, *_: Any) -> Handle:
        raise UnsupportedError("the simulator cannot run inline assembly")
