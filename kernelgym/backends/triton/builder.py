"""The interpreter's operations, with what Triton's own lack: bounds checks, work counts and a GPU's arithmetic."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgym.backends.base import UnsupportedError
from kernelgym.backends.triton import instructions
from kernelgym.backends.triton.assembly import run_assembly
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.memory import Memory
from kernelgym.backends.triton.numerics import (
    Handle,
    float32_product,
    is_kept_as_bits,
    multiply_add,
    scaled_rows,
    to_float,
    to_integer,
    to_tf32,
    widen,
)
from kernelgym.backends.triton.schedule import Schedule
from kernelgym.devices.gpus import Gpu
from kernelgym.runner.dispatch import unobserved

_TF32_PRODUCTS = {"TF32": 1, "TF32x3": 3, "BF16x3": 1.5, "BF16x6": 3}  # one in bfloat16 costs half of one in TF32
_TORCH_FLOAT8 = {
    "fp8e4nv": "float8_e4m3fn",
    "fp8e5": "float8_e5m2",
    "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}
_ON_ONE_BIT = {np.add: np.logical_xor, np.subtract: np.logical_xor}  # int1 wraps, where NumPy's bool does not

# libdevice's names, where torch and torch.special lack them or mean something else by them.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "fabs": torch.abs,
    "rint": torch.round,
    "nearbyint": torch.round,
    "llrint": torch.round,
    "float2int": torch.round,
    "round": lambda x: torch.trunc(x.double() + torch.copysign(torch.tensor(0.5), x)),
    "llround": lambda x: _LIBDEVICE["round"](x),
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "rhypot": lambda x, y: 1 / torch.hypot(x, y),
    "scalbn": torch.ldexp,
    "erfcinv": lambda x: -torch.special.ndtri(x.double() / 2) / 2**0.5,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "float_as_int": lambda x: x.view(torch.int32),
    "int_as_float": lambda x: x.view(torch.float32),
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
    "fma": lambda x, y, z: x.double() * y + z,
    "fdivide": torch.div,
    "rcp": torch.reciprocal,
    "remainder": lambda x, y: x - y * torch.round(x / y),
}
_AMD_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "iabs": torch.abs,
    "pown": torch.pow,
    "ilogb": lambda x: torch.frexp(x).exponent - 1,
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
}


def _libdevice_function(symbol: str) -> Callable[..., Any]:
    """Find the torch function for a libdevice symbol: `__nv_fdiv_rn` is `div`, and `__ocml_exp_f32` is `exp`."""
    name = re.sub(r"^__(nv|ocml|triton_hip)_(fast_)?|_(rn|f32|f64)$", "", symbol)
    if not symbol.startswith("__nv_") and name in _AMD_LIBDEVICE:
        return _AMD_LIBDEVICE[name]
    for candidate in (name, re.sub("[fd]$", "", name), re.sub("^[fd]", "", name)):
        for table in (_LIBDEVICE, vars(torch), vars(torch.special)):
            if callable(function := table.get(candidate)):
                return function
    raise UnsupportedError(f"the simulator has no libdevice function {symbol}")


def is_volatile_load(cache_modifier: Any, is_volatile: Any) -> bool:
    return bool(is_volatile) or getattr(cache_modifier, "name", "") == "CV"


def _division_by(divisor: Handle) -> int:
    return instructions.DIVISION_BY_CONSTANT if "constant" in divisor.attr else instructions.INTEGER_DIVISION


def splat_of(value: Handle, data: NDArray[Any]) -> Handle:
    """A handle for a block that repeats a scalar. It is a constant if the scalar is."""
    return stock.TensorHandle(data, value.dtype.scalar, {"constant": True} if "constant" in value.attr else {})


def _typed(result: Any, dtype: Any) -> Handle:
    """Give the result of an operation on `dtype` that type, or int1 if the operation was a comparison."""
    if result.dtype == bool:
        return stock.TensorHandle(result, tl.int1)
    if is_kept_as_bits(dtype):
        return to_float(result, dtype)
    return stock.TensorHandle(result.astype(stock._get_np_dtype(dtype), copy=False), dtype)


def _run_singly(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Triton's own form of an operation that a batch of programs cannot do."""

    def run(builder: "Builder", *args: Any) -> Any:
        builder.counter.runs_singly = True
        return operation(builder, *args)

    return run


class Builder(stock.InterpreterBuilder):  # type: ignore[misc]
    """The object that does each instruction of an interpreted kernel. It also counts work and checks addresses."""

    gpu: Gpu
    counter: WorkCounter
    memory: Memory
    schedule: Schedule
    fuses: bool  # a float32 product goes into a sum unrounded
    is_batched = False  # each array has a first axis for the programs

    def lanes(self, data: NDArray[Any]) -> int:
        """The size of one program's block."""
        return data.size

    def scalar(self, handle: Handle) -> Any:
        """The value of a scalar on which the kernel's path depends."""
        return handle.data.item()

    def _distinct_lanes(self, lhs: NDArray[Any], rhs: NDArray[Any]) -> int:
        """Count the lanes for which a GPU really does an integer operation.

        A block's indices mostly vary along one axis each, and the compiler computes each index only once.
        """
        first = int(self.is_batched)
        dense = lhs.ndim - first < 2 or (all(lhs.strides[first:]) and all(rhs.strides[first:]))
        return self.lanes(lhs) if dense else sum(lhs.shape[first:])

    def _allowed(self, pointers: Handle, mask: Handle, *, store: bool) -> Handle:
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        self.counter.follows_values |= not (store or pointers.get_element_ty().is_floating())
        lanes = np.ones(pointers.data.shape, bool) if mask is None else np.asarray(mask.data)
        return stock.TensorHandle(self.memory.access(pointers.data, lanes, size, store=store), tl.int1)

    def create_masked_load(
        self, pointers: Handle, mask: Handle, other: Handle, cache_modifier: Any, eviction_policy: Any, is_volatile: Any
    ) -> Handle:
        allowed = self._allowed(pointers, mask, store=False)
        if self.memory.is_real:
            values = super().create_masked_load(pointers, allowed, other, cache_modifier, eviction_policy, is_volatile)
        else:
            dtype = pointers.get_element_ty()
            made_up = np.full(pointers.data.shape, 0 if other is None else other.data, stock._get_np_dtype(dtype))
            values = stock.TensorHandle(made_up, dtype)
        if is_volatile_load(cache_modifier, is_volatile):
            self.counter.runs_singly = True
            self.schedule.synchronise()
        self.schedule.loaded(pointers.data, allowed.data, values.data)
        return values

    create_make_block_ptr = _run_singly(stock.InterpreterBuilder.create_make_block_ptr)
    create_descriptor_store = _run_singly(stock.InterpreterBuilder.create_descriptor_store)
    create_join = _run_singly(stock.InterpreterBuilder.create_join)
    create_split = _run_singly(stock.InterpreterBuilder.create_split)
    create_cat = _run_singly(stock.InterpreterBuilder.create_cat)
    create_gather = _run_singly(stock.InterpreterBuilder.create_gather)

    def create_descriptor_load(self, descriptor: Any, *args: Any, **kwargs: Any) -> Handle:
        self.counter.runs_singly = True
        values = super().create_descriptor_load(descriptor, *args, **kwargs)
        rounds = getattr(descriptor, "rounds_to_tf32", False)
        return stock.TensorHandle(to_tf32(values.data, nearest=True), values.dtype) if rounds else values

    def create_masked_store(self, pointers: Handle, value: Handle, mask: Handle, *args: Any) -> Handle:
        allowed = self._allowed(pointers, mask, store=True)
        self.schedule.storing(pointers.data, allowed.data, value.data)
        return super().create_masked_store(pointers, value, allowed, *args) if self.memory.is_real else None

    def create_atomic_rmw(self, operation: Any, pointers: Handle, value: Handle, mask: Handle, *args: Any) -> Handle:
        allowed = self._allowed(pointers, self._allowed(pointers, mask, store=True), store=False)
        self.counter.runs_singly = True
        self._contend(pointers, mask)
        self.schedule.synchronise()
        self.schedule.storing(pointers.data, allowed.data, value.data)
        if value.dtype.scalar.is_bf16() and operation.name == "FADD":
            return self._add_bfloat16(pointers, value, allowed)
        return super().create_atomic_rmw(operation, pointers, value, allowed, *args)

    def _contend(self, pointers: Handle, mask: Handle) -> None:
        active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if active.size:
            addresses, lanes = np.unique(active, return_counts=True)
            self.counter.contend(int(addresses[lanes.argmax()]), int(lanes.max()))

    def _add_bfloat16(self, pointers: Handle, value: Handle, mask: Handle) -> Handle:
        """Add atomically. Lanes that share an address take turns, and each rounds the sum."""
        addresses, waiting = pointers.data.ravel(), np.flatnonzero(mask.data)
        terms, before = widen(value).data.ravel(), np.zeros(pointers.data.size, np.uint16)
        while waiting.size:
            _, first = np.unique(addresses[waiting], return_index=True)
            lanes, waiting = waiting[first], np.delete(waiting, first)
            at = stock.TensorHandle(addresses[lanes], pointers.dtype)
            every = stock.TensorHandle(np.ones(lanes.size, bool), tl.int1)
            old = super().create_masked_load(at, every, None, None, None, False)
            super().create_masked_store(at, to_float(widen(old).data + terms[lanes], tl.bfloat16), every, None, None)
            before[lanes] = old.data
        return stock.TensorHandle(before.reshape(pointers.data.shape), tl.bfloat16)

    def create_atomic_cas(self, pointers: Handle, *args: Any) -> Handle:
        if not self._allowed(pointers, None, store=True).data.all():
            raise UnsupportedError("the simulator cannot compare and swap outside a tensor")
        self.counter.runs_singly = True
        self.schedule.synchronise()
        return super().create_atomic_cas(pointers, *args)

    def binary_op(self, lhs: Handle, rhs: Handle, op: Any) -> Handle:
        dtype, lanes = lhs.dtype.scalar, self.lanes(lhs.data)
        if dtype.is_floating():
            self.counter.step(lanes, flops=lanes)
            self.counter.issue(lanes, floats=instructions.FLOAT_DIVISION if op is np.divide else 1)
            return _typed(op(widen(lhs).data, widen(rhs).data), dtype)
        distinct = self._distinct_lanes(lhs.data, rhs.data)
        self.counter.step(lanes, integer_ops=distinct)
        self.counter.issue(distinct, others=_division_by(rhs) if op is np.fmod else 1)
        return _typed((_ON_ONE_BIT.get(op, op) if lhs.data.dtype == bool else op)(lhs.data, rhs.data), dtype)

    def create_fmul(self, lhs: Handle, rhs: Handle) -> Handle:
        product = self.binary_op(lhs, rhs, np.multiply)
        if self.fuses and product.dtype.is_fp32():
            product.attr["factors"] = lhs.data, rhs.data
        return product

    def create_fadd(self, lhs: Handle, rhs: Handle) -> Handle:
        return self._sum(lhs, rhs, np.add, np.positive)

    def create_fsub(self, lhs: Handle, rhs: Handle) -> Handle:
        return self._sum(lhs, rhs, np.subtract, np.negative)

    def _sum(self, lhs: Handle, rhs: Handle, op: Any, signed: Any) -> Handle:
        """Add or subtract. Of two products, the compiler fuses the second."""
        if factors := rhs.attr.get("factors"):
            return self.binary_op(lhs, rhs, lambda z, _: multiply_add(signed(factors[0]), factors[1], z))
        if factors := lhs.attr.get("factors"):
            return self.binary_op(lhs, rhs, lambda _, z: multiply_add(factors[0], factors[1], signed(z)))
        return self.binary_op(lhs, rhs, op)

    def unary_op(self, value: Handle, op: Any) -> Handle:
        self._count_special(value.data)
        return _typed(op(widen(value).data), value.dtype.scalar)

    def _count_special(self, data: NDArray[Any]) -> None:
        self.counter.step(lanes := self.lanes(data), flops=instructions.SPECIAL_FUNCTION * lanes)
        self.counter.issue(lanes, floats=instructions.SPECIAL_FUNCTION)

    def ternary_op(self, first: Handle, second: Handle, third: Handle, op: Any) -> Handle:
        self.counter.issue(self.lanes(third.data), floats=1)
        return super().ternary_op(first, second, third, op)

    def create_rsqrt(self, value: Handle) -> Handle:
        self.counter.issue(self.lanes(value.data), floats=instructions.SPECIAL_FUNCTION)
        return super().create_rsqrt(value)

    def create_addptr(self, pointers: Handle, offsets: Handle) -> Handle:
        self.counter.issue(self._distinct_lanes(pointers.data, offsets.data), others=1)
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        distances = np.multiply(offsets.data, size, dtype=np.int64, casting="unsafe").view(np.uint64)
        return stock.TensorHandle(pointers.data + distances, pointers.dtype)

    def create_splat(self, block: Any, value: Handle) -> Handle:
        data = np.empty(tuple(block.shape), stock._get_np_dtype(value.dtype))
        data[:] = value.data
        return splat_of(value, data)

    def get_int32(self, value: int) -> Handle:
        return stock.TensorHandle(np.array([value], np.int32), tl.int32, {"constant": True})

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        self.counter.step(lanes := self.lanes(z.data), flops=2 * lanes)
        self.counter.issue(lanes, floats=1)
        return to_float(widen(x).data.astype(np.float64) * widen(y).data + widen(z).data, z.dtype.scalar)

    def create_clampf(self, value: Handle, low: Handle, high: Handle, propagate_nan: Any) -> Handle:
        self.counter.issue(self.lanes(value.data), floats=2)
        at_least, at_most = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
        return to_float(at_most(at_least(widen(value).data, widen(low).data), widen(high).data), value.dtype.scalar)

    def create_umulhi(self, lhs: Handle, rhs: Handle) -> Handle:
        unsigned = (stock.TensorHandle(x.data.view(f"u{x.data.itemsize}"), x.dtype) for x in (lhs, rhs))
        return stock.TensorHandle(super().create_umulhi(*unsigned).data.view(lhs.data.dtype), lhs.dtype.scalar)

    def create_histogram(self, values: Handle, bins: int, mask: Handle) -> Handle:
        """Count values by their low bits, as the compiled code does, so one that is out of range wraps."""
        self.counter.runs_singly = True
        counted = values.data if mask is None else values.data[mask.data]
        padded = max(bins, self.gpu.warp_size)
        return _typed(np.bincount(counted.astype(np.int64) % padded, minlength=bins)[:bins], tl.int32)

    def create_idiv(self, lhs: Handle, rhs: Handle) -> Handle:
        self.counter.step(lanes := self.lanes(lhs.data), integer_ops=instructions.INTEGER_DIVISION * lanes)
        self.counter.issue(self._distinct_lanes(lhs.data, rhs.data), others=_division_by(rhs))
        return _typed((lhs.data - np.fmod(lhs.data, rhs.data)) // rhs.data, lhs.dtype.scalar)

    def create_maxnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmax)  # the GPU's instruction ignores a NaN

    def create_minnumf(self, lhs: Handle, rhs: Handle) -> Handle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_erf(self, value: Handle) -> Handle:
        return self.create_extern_elementwise("", "", "__nv_erf", [value], value.dtype, True)

    def get_bf16(self, value: float) -> Handle:
        return to_float(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Handle, dtype: Any) -> Handle:
        if dtype.scalar.is_floating():
            return to_float(widen(source).data, dtype.scalar)
        if source.dtype.scalar.is_floating():
            self.counter.follows_values = True
            return to_integer(widen(source).data, dtype.scalar)
        return super().cast_impl(source, dtype)

    def create_fp_to_fp(self, source: Handle, dtype: Any, rounding: Any) -> Handle:
        return to_float(widen(source).data, dtype.scalar, toward_zero=getattr(rounding, "name", "") == "RTZ")

    def create_dot(self, a: Handle, b: Handle, accumulator: Handle, precision: Any, *args: Any) -> Handle:
        lanes = self.lanes(a.data)
        flops = 2 * lanes * b.data.shape[-1]
        self.counter.multiply()
        bits = a.dtype.scalar.primitive_bitwidth
        if self.gpu.is_amd and self.gpu.lacks(_TORCH_FLOAT8.get(a.dtype.scalar.name, "")):
            bits = 16  # the compiler converts the operands
        if bits < 32:
            self.counter.step(lanes, tensor_flops=flops * bits // 32)
        elif bits == 32 and precision.name != "IEEE":
            self.counter.step(lanes, tensor_flops=int(flops * _TF32_PRODUCTS[precision.name]))
        else:
            self.counter.step(lanes, flops=flops)
            self.counter.issue(lanes, floats=b.data.shape[-1])
        if a.dtype.scalar.is_fp32():
            return stock.TensorHandle(float32_product(a.data, b.data, precision.name) + accumulator.data, tl.float32)
        return super().create_dot(widen(a), widen(b), accumulator, precision, *args)

    def create_dot_scaled(
        self,
        a: Handle,
        a_scale: Handle | None,
        a_format: Any,
        b: Handle,
        b_scale: Handle | None,
        b_format: Any,
        _fast_math: bool,
        a_along_k: bool,
        b_along_k: bool,
        accumulator: Handle,
    ) -> Handle:
        if self.gpu.lacks("float4_e2m1fn_x2"):
            raise UnsupportedError(
                f"the simulator cannot run tl.dot_scaled as the compiler emulates it on {self.gpu.name}"
            )
        self.counter.runs_singly = True
        left = scaled_rows(a, a_scale, a_format.name == "E2M1", a_along_k)
        transposed = stock.TensorHandle(b.data.swapaxes(-1, -2), b.dtype)
        right = scaled_rows(transposed, b_scale, b_format.name == "E2M1", b_along_k).swapaxes(-1, -2)
        bits = max(x.dtype.scalar.primitive_bitwidth for x in (a, b))  # float4 is priced as float8
        self.counter.multiply()
        self.counter.step(left.size, tensor_flops=2 * left.size * right.shape[-1] * bits // 32)
        return to_float(left @ right + accumulator.data, accumulator.dtype.scalar)

    def create_extern_elementwise(
        self, _library: str, _path: str, symbol: str, args: list[Handle], dtype: Any, _pure: bool
    ) -> Handle:
        # These tensors are the simulator's, not the solution's: no tracer may see them.
        with unobserved():
            result = _libdevice_function(symbol)(*(torch.from_numpy(np.array(arg.data)) for arg in args)).numpy()
        self._count_special(result)
        return stock.TensorHandle(result.astype(stock._get_np_dtype(dtype.scalar)), dtype.scalar)

    def create_inline_asm(
        self, text: str, constraints: str, args: list[Handle], types: list[Any], _pure: bool, pack: int
    ) -> Any:
        self.counter.runs_singly = True
        result = run_assembly(text, constraints, args, types, pack)
        self.counter.step(result.data.size, flops=result.data.size)
        self.counter.issue(result.data.size, floats=1)
        return SimpleNamespace(get_result=lambda _: result)
