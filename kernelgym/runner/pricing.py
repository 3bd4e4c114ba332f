"""How much arithmetic a PyTorch operator does.

An operator has a formula here, or is known to do a few operations for each element. Any other is unpriced, so that
one which a new PyTorch adds is never taken for a cheap one.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from kernelgym.runner.dispatch import tree_leaves
from kernelgym.runner.operators import (
    CPU_ATTENTION,
    LEFT_FACTOR,
    is_matmul,
    matmul_bits,
    named_arguments,
    plain_name,
    tensors_in,
)
from rewards.evidence import Op

_STREAMING_TAGS = {torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.view_copy, torch.Tag.inplace_view}
_STREAMING = re.compile(
    r"""
    .*(pool|batch_norm|softmax|loss|upsample|_pad(\dd|_nd)|index|indices|scatter|dropout|quantize|shuffle|_window|assert).*
    | .*(group|layer|rms|weight)_norm.* | _foreach_(?!mm).* | _?unique.* | _?(log)?cum(sum|prod|max|min).*
    | (rand|normal|uniform|bernoulli|binary_cross_entropy|grid_sampler|affine_grid|rrelu|embedding|repeat|nonzero).*
    | (glu|hardswish|hardsigmoid|hardtanh|log_sigmoid|_prelu|elu|gelu|mish|silu|softplus|leaky_relu|masked_).*
    | _?(copy|to_copy|reshape_copy|copy_from|lazy_clone|cat|chunk_cat|stack|flip|roll|rot90|tri[lu]|gather|take|put)
    | sort|topk|kthvalue|(nan)?median|mode|searchsorted|bucketize|bincount|histc|isin|multinomial|segment_reduce
    | im2col|col2im|diag_embed|block_diag|trace|addr|linalg_cross|dist|renorm|complex|polar|floor_divide|fill|zero
    | _add_relu|_aminmax|_is_(all|any)_true|_efficientzerotensor|_pin_memory|__i?[lr]shift|(select|slice)_backward
    | exponential|cauchy|geometric|log_normal|poisson|logspace|range|fft_r?fftfreq|_thnn_fused_(gru|lstm)_cell
    | (diagonal|unfold)_backward|_transform_bias_rescale_qkv|_pack_padded_sequence|.*shrink_backward|_masked_scale
    | cudnn_(affine_grid|grid_sampler).*|binomial|_standard_gamma|histogram|resize_as|set
    """,
    re.VERBOSE,
)
Formula = Callable[[Sequence[Any], torch.Tensor], float]  # of the arguments and the first result
_FORMULAS: dict[str, Formula] = {
    "addbmm": lambda args, out: 2 * args[1].numel() * out.shape[-1],
    "_grouped_mm": lambda args, out: 2 * args[0].numel() * out.shape[-1],
    CPU_ATTENTION: lambda args, _: 4 * args[0].numel() * args[1].shape[-2],
    f"{CPU_ATTENTION}_backward": lambda args, _: 10 * args[1].numel() * args[2].shape[-2],  # five products
    "mkldnn_rnn_layer_backward": lambda args, _: 2 * _recurrent(args[0], args[1:3]),
    "_cudnn_rnn_backward": lambda args, _: 2 * _recurrent(args[0], args[1]),
    "mkldnn_rnn_layer": lambda args, _: _recurrent(args[0], args[1:3]),
    "_cudnn_rnn": lambda args, _: _recurrent(args[0], args[1]),
    "_cdist_forward": lambda args, out: 3 * out.numel() * args[0].shape[-1],
    "_pdist_forward": lambda args, out: 3 * out.numel() * args[0].shape[-1],
    "_euclidean_dist": lambda args, out: 2 * out.numel() * args[0].shape[-1],
    "_embedding_bag": lambda args, out: 2 * args[1].numel() * out.shape[-1],
    "_embedding_bag_forward_only": lambda args, out: 2 * args[1].numel() * out.shape[-1],
    **dict.fromkeys(("_fft_c2c", "_fft_r2c", "_fft_c2r"), lambda args, out: _fourier(args[0], out, args[1])),
}
_MODELLED_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")  # the others choose an algorithm


def with_arithmetic(op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any, tf32: bool) -> Op:
    """Add an operator's FLOPs and precision to its record."""
    given = {name: value for name, value in kwargs.items() if name != "out"}
    tensors, name = tensors_in((args, given, result)), plain_name(func)
    op = replace(op, matmul_bits=matmul_bits(func, tensors_in((args, given)), tf32))
    dense = not opaque_bytes((args, kwargs, result))
    count = _count(func, args, given, result) if dense else None
    if count is None:
        priced = dense and _is_streaming(func)
        return replace(op, flops=max((tensor.numel() for tensor in tensors), default=0), priced=priced)
    if not is_matmul(func):
        return replace(op, flops=count)
    factor = args[LEFT_FACTOR.get(name, 0)]
    count *= 4 if factor.is_complex() else 1
    op = replace(op, product_flops=count)
    if name.startswith(CPU_ATTENTION) and named_arguments(func, args, kwargs)["is_causal"]:
        count //= 2
    size = factor.element_size()
    on_tensor_cores = size < 4 or (size == 4 and (tf32 or "conv" in name))
    return replace(op, tensor_flops=count * size // 4) if on_tensor_cores else replace(op, flops=count)


def opaque_bytes(value: object) -> int:
    """The bytes that sparse or otherwise packed tensors would have if they were dense."""
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
    return sum(x.numel() * x.element_size() for x in tensors if x.layout != torch.strided)


def _count(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int | None:
    name, results = plain_name(func), tensors_in(result)
    if func.namespace != "aten" or not results:
        return None
    if name in _FORMULAS:
        return int(_FORMULAS[name](args, results[0]))
    if name in LEFT_FACTOR:
        return int(2 * results[0].numel() * args[LEFT_FACTOR[name]].shape[-1])
    if func.overloadpacket in flop_registry and ("conv" not in name or name in _MODELLED_CONVOLUTIONS):
        return int(flop_registry[func.overloadpacket](*args, **kwargs, out_val=result))
    return None


@cache
def _is_streaming(func: Any) -> bool:
    """Whether the operator's work is in proportion to its tensors. Often only one of its forms has the tag."""
    name = plain_name(func)
    if func.namespace not in ("aten", "prims") or is_matmul(func):
        return False
    packets = (func.overloadpacket, getattr(torch.ops.aten, name, func.overloadpacket))
    tags = {tag for packet in packets for form in packet.overloads() for tag in getattr(packet, form).tags}
    return bool(tags & _STREAMING_TAGS or _STREAMING.fullmatch(name))


def _recurrent(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> int:
    return 2 * math.prod(x.shape[:-1]) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _fourier(x: torch.Tensor, out: torch.Tensor, dims: Sequence[int]) -> float:
    signal = max(x, out, key=torch.Tensor.numel)
    return 5 * signal.numel() * math.log2(max(math.prod(signal.shape[dim] for dim in dims), 2))
