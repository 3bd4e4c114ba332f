"""Sorts PyTorch's operators into categories, in each of which they reach about the same share of a GPU's peak."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelgym.devices.arena import round_up
from kernelgym.runner.operators import tensors_in
from rewards.evidence import Op

_BY_NAME = {
    "attention": r"attention",
    "pool": r"pool",
    "batch_norm": r"batch_norm",
    "norm": r"(group|layer|rms)_norm",
    "softmax": r"softmax",
    "logsumexp": r"logsumexp",
    "scan": r"cum(sum|prod|max|min)|sort|topk",
    "loss": r"loss|cross_entropy|kl_div",
    "reduction": r"^(sum|mean|prod|(var|std)(_mean)?|all|any|(a|arg)?(min|max)|aminmax|(linalg_vector_)?norm)$",
    "copy": r"^(clone|copy|_to_copy|cat|stack|flip|roll|repeat|tri[lu]|gather|embedding|index.*|.*pad.*|upsample.*)$",
}


_CONVOLUTIONS = (
    "conv",
    "conv3d",
    "transposed_conv",
    "transposed_conv3d",
    "upsampling_conv",
    "upsampling_conv3d",
    "depthwise_conv",
)
CATEGORIES = ("elementwise", "broadcast", "matmul", *_CONVOLUTIONS, *_BY_NAME, "instance_norm", "slow_softmax")
OUT_TILE, IN_TILE = 32, 8  # cuDNN pads channels to multiples of about these
WINDOW_FLOPS = 16  # to find and test each element of a pooling window
ROW_FLOPS = 2**16  # a norm gives each row a whole block of threads, however short it is
ENOUGH_ROWS = 512  # blocks that fill a large GPU
CACHED_ROW = 2**14  # a softmax reads longer rows, and strided ones, several times


def categorised(op: Op, args: Sequence[Any], result: Any) -> Op:
    name = op.name.rstrip("_")
    if not op.priced:
        return replace(op, category="matmul" if op.matmul_bits else "elementwise")
    if name in ("convolution", "_convolution"):
        return _convolution(op, args[:9], result)
    if name == "convolution_backward":
        return replace(op, category="conv3d" if args[2].dim() == 5 else "conv")
    if category := next((category for category, pattern in _BY_NAME.items() if re.search(pattern, name)), None):
        return _refined(replace(op, category=category), args, tensors_in(result))
    if op.matmul_bits:
        return replace(op, category="matmul")
    # PyTorch's vectorised kernels need operands of one shape and layout.
    layouts = {(x.shape, x.stride()) for x in tensors_in((args, result)) if x.dim()}
    return replace(op, category="elementwise" if len(layouts) < 2 else "broadcast")


def _refined(op: Op, args: Sequence[Any], results: list[torch.Tensor]) -> Op:
    x = args[0]
    if "backward" in op.name:  # its arguments are others, and nothing more is known of its speed
        return op
    if op.name in ("max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d", "avg_pool3d"):
        window = math.prod(args[1]) ** (1 if len(args[1]) > 1 else 3 if "3d" in op.name else 2)
        return replace(op, extra_flops=WINDOW_FLOPS * window * results[0].numel())
    if op.category == "norm" and len(results) > 1:
        rows = max(results[-1].numel(), 1)
        return replace(op, extra_flops=ROW_FLOPS * rows, extra_bytes=op.bytes * max(ENOUGH_ROWS - rows, 0) // rows)
    if op.category == "loss" and not op.name.startswith("nll") and results[0].numel() < x.numel():
        return replace(op, extra_bytes=2 * x.numel() * x.element_size())  # each element's loss is stored, then summed
    if op.name == "native_batch_norm" and args[5]:  # it works out the statistics
        return replace(op, category="instance_norm")
    along_one_dim = op.category == "softmax" and x.dim() and isinstance(args[1], int)
    if along_one_dim and (args[1] % x.dim() < x.dim() - 1 or x.shape[-1] > CACHED_ROW):
        return replace(op, category="slow_softmax")
    return op


def _convolution(op: Op, args: Sequence[Any], out: torch.Tensor) -> Op:
    """Categorise a convolution, and add cuDNN's extra work.

    cuDNN works at every output position, even where a stride leaves zeros, and adds the bias in a second pass.
    """
    x, weight, bias, stride, _, _, transposed, _, groups = args
    op = replace(op, extra_bytes=0 if bias is None else 2 * out.numel() * out.element_size())
    if groups > 1 and groups == x.shape[1]:
        return replace(op, category="depthwise_conv", flops=op.flops + op.tensor_flops, tensor_flops=0)
    channels = groups * round_up(out.shape[1] // groups, OUT_TILE) * round_up(x.shape[1] // groups, IN_TILE)
    flops = 2 * out.numel() // max(out.shape[1], 1) * channels * math.prod(weight.shape[2:]) * x.element_size() // 4
    kind = "" if not transposed else "upsampling_" if max(stride) > 1 else "transposed_"
    category = kind + ("conv3d" if weight.dim() == 5 else "conv")
    if math.prod(weight.shape[2:]) == 1:
        category = "matmul"
    return replace(op, category=category, extra_flops=max(flops - op.tensor_flops - op.flops, 0))
