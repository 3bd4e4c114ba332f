"""Tracks which of a solution's tensors a machine with a GPU would keep on the host.

On `sim` every tensor is in the host's memory, so those carry a mark. A tensor whose origin is not known has none, and
counts as the GPU's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelgym.runner.dispatch import is_registered_operator, unobserved

_MARK = "_kernelgym_on_host"
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "matmul", "and", "or", "eq", "ne", "lt", "le", "gt", "ge")
# Functions that refuse tensors from two devices, unless the host's are scalars. Copies and indexing accept them.
_ON_ONE_DEVICE = {
    *(form.format(name) for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")),
    *("mm", "bmm", "addmm", "baddbmm", "einsum", "linear", "cat", "stack", "where", "maximum", "minimum"),
    *("masked_fill", "masked_fill_", "gather", "index_select", "embedding", "layer_norm", "group_norm", "batch_norm"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
}


def is_on_host(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def mark(tensor: torch.Tensor, on_host: bool) -> torch.Tensor:
    if on_host:
        vars(tensor)[_MARK] = True
    else:
        vars(tensor).pop(_MARK, None)
    return tensor


def call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], to_host: bool | None) -> Any:
    """Call one of PyTorch's functions, and mark its results. `to_host` is None if the call names no device."""
    operands, name = _tensors((*args, *kwargs.values())), getattr(func, "__name__", "")
    on_host = [tensor for tensor in operands if is_on_host(tensor)]
    if not on_host and not to_host:
        return func(*args, **kwargs)
    mixed = len(on_host) < len(operands)
    with unobserved():
        if mixed and name in _ON_ONE_DEVICE and any(tensor.dim() and tensor.numel() for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
    result = func(*args, **kwargs)
    if name in ("__set__", "set_") and mixed:  # it has taken another tensor's memory
        mark(args[0], on_host=False)
    if to_host is not None and isinstance(result, torch.Tensor) and "out" not in kwargs:
        if is_on_host(result) != to_host and any(result is operand for operand in operands):
            with unobserved():
                result = result.detach()  # the original stays where it is
        return mark(result, to_host)
    if not mixed and not is_registered_operator(func):  # whose body may have moved them
        for tensor in _tensors((result,)):
            mark(tensor, on_host=True)
    return result


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    items = (item for value in values for item in (value if isinstance(value, tuple | list) else (value,)))
    return [item for item in items if isinstance(item, torch.Tensor)]
