"""Runs a whole model on meta tensors, which have shapes and no values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kernelgym.devices.meta import META, Fused, ValueGuesser
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.operators import name_of


@contextmanager
def without_values() -> Iterator[None]:
    with ValueGuesser(), OperatorWatch(_in_any_type), META, Fused():
        yield


def _in_any_type(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch works out the shape of a mixture of experts' grouped product only in bfloat16."""
    if name_of(func) != "_grouped_mm":
        return func(*args, **kwargs)
    left, right, *rest = args
    return func(left.to(torch.bfloat16), right.to(torch.bfloat16), *rest, **kwargs).to(left.dtype)
