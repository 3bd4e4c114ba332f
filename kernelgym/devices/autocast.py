"""`torch.autocast("cuda")` for the simulated GPU, whose tensors PyTorch's own casts would pass over.

The tables follow the lists in PyTorch's `ATen/autocast_mode.h`. As there, the casts happen in the dispatcher, so they
also reach the operators that a composite one calls.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from kernelgym.devices.host_tensors import is_on_host
from kernelgym.runner.dispatch import CastingLayer, in_function_mode, tree_leaves, tree_map_only

IN_16_BITS = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution prelu
    addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus layer_norm
    native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss
    cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d
    upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
"""
GIVING_FLOAT32 = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum norm"
IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
# What runs here in place of cuDNN's recurrent layers and of CUDA's attention, which are cast to 16 bits too.
_STAND_INS = "lstm gru rnn_tanh rnn_relu _scaled_dot_product_flash_attention_for_cpu"


def _is_eligible(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or is_on_host(value):
        return False
    return value.is_floating_point() and value.dtype != torch.float64


def _in(dtype: torch.dtype, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    return func(*args, **kwargs)


def _in_16_bits(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _in(torch.get_autocast_dtype("cuda"), func, args, kwargs)


def _in_widest(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    wide = any(_is_eligible(x) and x.dtype == torch.float32 for x in tree_leaves((args, kwargs)))
    return _in(torch.float32, func, args, kwargs) if wide else _in_16_bits(func, args, kwargs)


def _giving_float32(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Ask for a float32 result, unless the caller has chosen a type."""
    if not _is_eligible(args[0]) or any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return func(*args, **kwargs)
    if func.overloadpacket is torch.ops.aten.norm:  # these overloads take no type
        return _in(torch.float32, func, args, kwargs)
    return func(*args, **kwargs | {"dtype": torch.float32})


def _refuse(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_on_host(args[0]):
        return func(*args, **kwargs)
    raise RuntimeError("binary_cross_entropy and BCELoss are unsafe to autocast. Use binary_cross_entropy_with_logits")


@cache
def _layer() -> CastingLayer:
    layer = CastingLayer()
    for names, policy in (
        (IN_16_BITS, _in_16_bits),
        (IN_FLOAT32, partial(_in, torch.float32)),
        (GIVING_FLOAT32, _giving_float32),
        (IN_WIDEST, _in_widest),
        ("binary_cross_entropy", _refuse),
    ):
        layer.add(names.split(), policy, only_cast_on_cuda=True)
    layer.add(_STAND_INS.split(), _in_16_bits, only_cast_on_cuda=False)
    return layer


def casting(operands: object) -> AbstractContextManager[None]:
    """A context for one of PyTorch's functions, in which the GPU's tensors get CUDA's casts and never the CPU's."""
    return (
        _casting(operands) if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu") else nullcontext()
    )


@contextmanager
def _casting(operands: object) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_autocast_enabled("cuda"):
            stack.enter_context(_layer().active())
        if not any(isinstance(x, torch.Tensor) and is_on_host(x) for x in tree_leaves(operands)):
            stack.enter_context(CastingLayer.without_cpu_casts())
        yield


@cache
def allow_inside(mode: type) -> None:
    """Keep `torch.autocast("cuda")` from switching itself off for want of a GPU, on a thread that is in such a mode."""
    common: Any = torch.cuda.amp.common
    lacks_gpu, has_bfloat16 = common.amp_definitely_not_available, torch.cuda.is_bf16_supported
    common.amp_definitely_not_available = lambda: not in_function_mode(mode) and lacks_gpu()
    vars(torch.cuda)["is_bf16_supported"] = lambda *a, **k: in_function_mode(mode) or has_bfloat16(*a, **k)
