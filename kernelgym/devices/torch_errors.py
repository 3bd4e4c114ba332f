"""Classifies PyTorch's and CUDA's errors. They have few types, so this module, and no other, reads their text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kernelgym.errors import DeviceError, DeviceFullError

_NO_DEVICE_MEMORY = re.compile(r"CUDA error: out of memory|_STATUS_\w*ALLOC\w*_FAILED")
_DEVICE_FAULT = re.compile(
    r"CUDA error: (?!device-side assert|invalid (configuration|argument)|CUBLAS_STATUS_(INVALID_VALUE|NOT_SUPPORTED))"
    r"|CUDNN_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)"
)
_NO_CUDA = re.compile(
    "not compiled with CUDA|not linked with support for cuda|No CUDA GPUs|no NVIDIA driver|instantiate dummy base class"
)


def is_host_full(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def is_device_full(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_DEVICE_MEMORY.search(str(error)))


def is_device_fault(error: BaseException) -> bool:
    """Whether this is a CUDA error that a task's own indices, sizes and types cannot bring about."""
    return bool(_DEVICE_FAULT.search(str(error)))


def comes_from_cuda(error: BaseException) -> bool:
    return isinstance(error, torch.AcceleratorError) or bool(re.search("CUDA|CUBLAS|CUDNN", str(error)))


def lacks_cuda(error: BaseException) -> bool:
    return bool(_NO_CUDA.search(str(error)))


def reports_hardware_fault(message: str) -> bool:
    """Whether a message quotes one of CUDA's uncorrectable ECC or NVLink errors."""
    return "uncorrectable" in message


def blames_meta(message: str) -> bool:
    """Whether a message is about meta tensors. Triton's "meta-parameters" and `torch.meta.HalfTensor` are not."""
    return bool(re.search(r"meta(?![-.]\w)", message, re.IGNORECASE))


@contextmanager
def as_device_errors() -> Iterator[None]:
    """Turn PyTorch's device errors in the grader's own code into `DeviceFullError` or `DeviceError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DeviceFullError(str(error)) from error
    except torch.AcceleratorError as error:
        raise DeviceError(str(error)) from error
