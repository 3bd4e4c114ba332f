"""An arena in GPU memory, shared through CUDA's virtual memory API.

PyTorch's own CUDA IPC would not do: it exports the allocator's whole block, which may hold answers, and its
handles do not cross PID namespaces.
"""

from types import SimpleNamespace
from typing import Any, Self

import torch
from cuda.bindings import driver

from kernelgym.devices.arena import Arena, round_up
from kernelgym.errors import DeviceFullError, InfraError

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE


def allocation_properties(index: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = _DESCRIPTOR
    properties.location.type = _ON_DEVICE
    properties.location.id = index
    return properties


def read_write_access(index: int) -> Any:
    access = driver.CUmemAccessDesc()
    access.location.type = _ON_DEVICE
    access.location.id = index
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceFullError("the GPU has no room for the memory that the referee shares with a runner")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise InfraError(f"{function.__name__} failed with {status.name}; grader.transport=host avoids this call")
    return results[0] if results else None


class CudaArena(Arena):
    """An arena in the memory of the current GPU."""

    def __init__(self, fd: int, size: int, handle: Any = None) -> None:
        super().__init__(fd, size)
        self._index = torch.cuda.current_device()
        torch.cuda.synchronize()  # makes PyTorch's context current for the driver calls
        if handle is None:
            handle = _call(driver.cuMemImportFromShareableHandle, fd, _DESCRIPTOR)
        self._address = _call(driver.cuMemAddressReserve, size, 0, 0, 0)
        _call(driver.cuMemMap, self._address, size, 0, handle, 0)
        _call(driver.cuMemRelease, handle)  # the mapping keeps the memory alive
        _call(driver.cuMemSetAccess, self._address, size, [read_write_access(self._index)], 1)
        interface = {"shape": (size,), "typestr": "|u1", "data": (int(self._address), False), "version": 2}
        self.memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{self._index}")

    @classmethod
    def create(cls, size: int) -> Self:
        torch.cuda.synchronize()
        properties = allocation_properties(torch.cuda.current_device())
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = round_up(max(size, 1), _call(driver.cuMemGetAllocationGranularity, properties, minimum))
        handle = _call(driver.cuMemCreate, size, properties, 0)
        arena = cls(int(_call(driver.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0)), size, handle)
        arena.memory.zero_()  # these pages may have held answers
        return arena

    def close(self) -> None:
        torch.cuda.synchronize(self._index)
        super().close()
        _call(driver.cuMemUnmap, self._address, self.size)
        _call(driver.cuMemAddressFree, self._address, self.size)
