"""Handles the types that casts and arithmetic must treat apart: complex ones, and floats of 8 bits or fewer."""

import warnings

import torch


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_castable(x: torch.Tensor) -> bool:
    """Whether a change of precision applies to a tensor. One in float8 is quantised on purpose, and stays so."""
    return x.is_floating_point() and not is_float8(x.dtype)


def as_bytes_if_packed(x: torch.Tensor) -> torch.Tensor:
    """View pairs of float4 values as the bytes that hold them, since PyTorch cannot even cast that type."""
    return x.view(torch.uint8) if x.dtype is getattr(torch, "float4_e2m1fn_x2", None) else x


def computable(x: torch.Tensor) -> torch.Tensor:
    """The same values in a type that has arithmetic. bfloat16 holds every float8 value exactly."""
    x = as_bytes_if_packed(x)
    return x.bfloat16() if is_float8(x.dtype) else x


def as_real(x: torch.Tensor) -> torch.Tensor:
    """View a complex tensor as pairs of real numbers. A lazy conjugate is copied."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def cast_type(x: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    """A tensor's type after a change of precision. A complex one only widens, since 16 bits have few operators."""
    if x.is_complex() and dtype is torch.float64:
        return torch.complex128
    return dtype if is_castable(x) else x.dtype


def cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Do as `model.to(dtype)`, but leave float8 weights as they are, and keep complex ones complex."""
    parameters = [(weight, weight.data) for weight in model.parameters() if _is_special(weight)]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if _is_special(buffer)
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Casting complex values to real")
        model = model.to(dtype)
    for weight, values in parameters:
        weight.data = values.to(cast_type(values, dtype))
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(cast_type(buffer, dtype)))
    return model


def _is_special(x: torch.Tensor) -> bool:
    return x.is_complex() or is_float8(x.dtype)
