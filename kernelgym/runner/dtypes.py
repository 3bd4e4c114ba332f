"""Handles floating-point types of 8 bits, for which PyTorch has casts and hardly any other operator."""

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


def cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Do as `model.to(dtype)`, but leave parameters and buffers in float8 as they are."""
    parameters = [(weight, weight.data) for weight in model.parameters() if is_float8(weight.dtype)]
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_float8(buffer.dtype)
    ]
    model = model.to(dtype)
    for weight, values in parameters:
        weight.data = values
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    return model
