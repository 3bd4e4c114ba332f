"""Exports a tensor through DLPack as a GPU's, for a compiler that reads only its type, shape and strides."""

import ctypes
from typing import Any

import torch

_CUDA = 2
_ADDRESS = 2**40  # as well aligned as any allocation. Nothing reads it
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class WithoutMemory:
    """A DLPack producer that describes a tensor as being on the first GPU. A meta tensor cannot be exported."""

    def __init__(self, tensor: torch.Tensor) -> None:
        memory = (ctypes.c_char * max(tensor.untyped_storage().nbytes(), tensor.element_size())).from_address(_ADDRESS)
        flat = torch.frombuffer(memory, dtype=tensor.dtype)
        self._tensor = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self._tensor.requires_grad_(tensor.requires_grad)  # which PyTorch refuses to export, on a GPU too

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._tensor.__dlpack__()
        # A DLTensor starts with its data's address, and then its device's type.
        ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = _CUDA
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, 0
