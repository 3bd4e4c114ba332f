"""A GPU simulated on the CPU: kernels are compiled for it, then interpreted."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

from kernelgym.devices.base import Device
from kernelgym.devices.cuda_shim import CudaShim, fake_cuda_module


@dataclass(frozen=True)
class Sim(Device):
    """The simulated GPU. Its tensors are on the CPU, but say that they are on `cuda:0`."""

    name: ClassVar[str] = "sim"
    interprets: ClassVar[bool] = True

    def active(self) -> AbstractContextManager[object]:
        return CudaShim(self.place)

    def adopt(self) -> "Sim":
        fake_cuda_module(self.gpu)
        return self
