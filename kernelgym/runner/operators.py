"""What a PyTorch operator is, and what it reads and writes."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from kernelgym.devices.roofline import TF32_BITS
from kernelgym.runner.dispatch import tree_leaves
from rewards.evidence import OpKind

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLS = {
    *(form for name in ("zeros", "ones", "full") for form in (name, f"{name}_like", f"new_{name}")),
    *("fill_", "zero_", "arange", "scalar_tensor", "eye", "linspace"),
}
_OVERWRITES = {"copy_", "fill_", "zero_"}
_UPDATE_STATISTICS = {"native_batch_norm", "cudnn_batch_norm"}  # in training mode, though their schemas do not say so
_OWN_NAMESPACES = {"aten", "prim", "prims", "profiler", "mkldnn", "mkl", "quantized", "inductor"}
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# The matrix products, each with the place of its left factor among its arguments.
LEFT_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "linear", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1),
}
_OTHER_PRODUCTS = re.compile(r"attention|rnn|transformer|conv(?!ert)|_mm|addmm|_(tri)?linear")


def tensors_in(value: object) -> list[torch.Tensor]:
    """The dense tensors among a structure's leaves. The usual containers are walked here, which is quicker."""
    found, waiting = [], [value]
    while waiting:
        item: Any = waiting.pop()
        if (kind := type(item)) is tuple or kind is list:
            waiting += item[::-1]
        elif kind is dict:
            waiting += reversed(item.values())
        elif isinstance(item, torch.Tensor):
            found.append(item)
        elif kind not in (int, float, bool, type(None)):
            found += (leaf for leaf in tree_leaves(item) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in found if tensor.layout == torch.strided]


def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def plain_name(func: Any) -> str:
    """The name that an operator shares with its in-place form."""
    return name_of(func).rstrip("_")


def kind_of(func: Any) -> OpKind:
    name = name_of(func)
    if name in _ALLOCATIONS or name in ("lift_fresh", "resize_"):  # the former is torch.tensor(...) and from_numpy
        return OpKind.ALLOCATE
    if name in ("_local_scalar_dense", "equal", "allclose"):
        return OpKind.HOST
    return OpKind.FILL if name in _FILLS else OpKind.TORCH


def is_matmul(func: Any) -> bool:
    """Whether a GPU may run this operator, or an honest kernel in its place, in TF32."""
    name = plain_name(func)
    return name in LEFT_FACTOR or (bool(_OTHER_PRODUCTS.search(name)) and not re.search("upsample|sparse", name))


def matmul_bits(func: Any, operands: Sequence[torch.Tensor], tf32: bool) -> int:
    types = (x.dtype.to_real() for x in operands if x.is_floating_point() or x.is_complex())
    bits = min((8 * dtype.itemsize for dtype in types), default=0) if is_matmul(func) else 0
    return TF32_BITS if bits == 32 and (tf32 or "conv" in name_of(func)) else bits


def is_user_defined(func: Any) -> bool:
    return func.namespace not in _OWN_NAMESPACES


def is_view(func: Any) -> bool:
    return bool(func.is_view) and kind_of(func) is OpKind.TORCH


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, with the defaults of those that were left out."""
    return {
        parameter.name: args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(func._schema.arguments)
    }


def operands(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The tensors whose values an operator reads, and those that it changes."""
    read, changed = [], []
    uses_values = kind_of(func) not in (OpKind.ALLOCATE, OpKind.FILL) or name_of(func) == "fill_"
    for position, parameter in enumerate(func._schema.arguments):
        tensors = tensors_in(args[position] if position < len(args) else kwargs.get(parameter.name))
        writes = parameter.alias_info is not None and parameter.alias_info.is_write
        if writes and torch.Tag.inplace_view not in func.tags:
            changed += tensors
        if uses_values and not (writes and (parameter.is_out or name_of(func) in _OVERWRITES)):
            read += tensors
    if name_of(func) in _UPDATE_STATISTICS and (given := named_arguments(func, args, kwargs))["training"]:
        changed += tensors_in((given["running_mean"], given["running_var"]))
    return read, changed


def touched_bytes(tensor: torch.Tensor) -> int:
    """The bytes that reading or writing a tensor moves. A broadcast tensor's memory counts once."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())
