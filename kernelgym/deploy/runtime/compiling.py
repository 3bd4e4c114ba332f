"""Shows a kernel to `torch.compile` as one custom operator, so that the graph stays whole whatever its code is.

An operator cannot keep a solution's autograd graph between the passes, so the backward operator runs the forward again.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from .signature import dtype_of

if TYPE_CHECKING:
    from .kernel import Site

_NAMESPACE = re.sub(r"\W", "_", __name__)  # each packaged copy of this module has its own
_SITES: WeakValueDictionary[str, "Site"] = WeakValueDictionary()
_NUMBERS = count()


def register(site: "Site") -> str:
    """Return the key under which the operators find a site. It names the kernel too, since compiled code is cached."""
    _SITES[key := f"{site.kernel.key}/{next(_NUMBERS)}"] = site
    return key


@torch.library.custom_op(f"{_NAMESPACE}::forward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def forward(key: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Run a site's kernel. `tensors` are its inputs, and then its weights."""
    site = _SITES[key]
    with torch.no_grad():
        return _apart(site.run(tensors[: len(site.kernel.signature.inputs)]), tensors)


@forward.register_fake
def _forward_shapes(key: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    signature = _SITES[key].kernel.signature
    sizes = signature.sizes_of(tensors[: len(signature.inputs)]) or {}
    return [tensors[0].new_empty(out.shape_at(sizes), dtype=dtype_of(out.dtype)) for out in signature.outputs]


@torch.library.custom_op(f"{_NAMESPACE}::backward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _backward(
    key: str, tensors: list[torch.Tensor], upstream: list[torch.Tensor], wanted: list[bool]
) -> list[torch.Tensor]:
    site = _SITES[key]
    inputs = len(site.kernel.signature.inputs)
    with _recording():
        leaves = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(tensors, wanted, strict=True)]
        outputs = [output for output in site.run(leaves[:inputs], leaves[inputs:]) if output.is_floating_point()]
        pairs = [pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad]
        roots, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            roots, [leaf for leaf in leaves if leaf.requires_grad], seeds, materialize_grads=True
        )
    return _apart(found, [*tensors, *upstream])


@_backward.register_fake
def _backward_shapes(
    key: str, tensors: list[torch.Tensor], upstream: list[torch.Tensor], wanted: list[bool]
) -> list[torch.Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(tensors, wanted, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[str, list[torch.Tensor]], output: list[torch.Tensor]) -> None:
    ctx.key, ctx.wanted = inputs[0], [tensor.requires_grad for tensor in inputs[1]]
    ctx.differentiable = [tensor.is_floating_point() for tensor in output]
    ctx.save_for_backward(*inputs[1])


def _differentiate(ctx: Any, upstream: list[torch.Tensor]) -> tuple[None, list[torch.Tensor | None]]:
    upstream = [gradient for gradient, real in zip(upstream, ctx.differentiable, strict=True) if real]
    found = iter(_backward(ctx.key, list(ctx.saved_tensors), upstream, ctx.wanted))
    return None, [next(found) if needed else None for needed in ctx.wanted]


forward.register_autograd(_differentiate, setup_context=_save)


def _apart(results: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Make an operator's results what the compiler expects: contiguous, and each alone in its memory."""
    used, owned = {tensor.untyped_storage().data_ptr() for tensor in given}, []
    for result in results:
        shared = result.untyped_storage().data_ptr() in used or result.storage_offset()
        owned.append(result.detach().clone(memory_format=torch.contiguous_format) if shared else result.contiguous())
        used.add(result.untyped_storage().data_ptr())
    return owned


@contextmanager
def _recording() -> Iterator[None]:
    """Let autograd record inside an operator, where the dispatcher has switched it off. PyTorch has no public way."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack, torch.enable_grad():
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield
