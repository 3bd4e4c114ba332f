"""A GPU simulated on the CPU: kernels are compiled for it, then interpreted."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from kernelgym.devices.base import Device
from kernelgym.devices.cuda_shim import CudaShim, fake_cuda_module

_PLACE = torch.device("cpu")  # one object, by which nested shims know the simulated GPU


@dataclass(frozen=True)
class Sim(Device):
    """The simulated GPU. Its tensors are on the CPU, but say that they are on `cuda:0`."""

    name: ClassVar[str] = "sim"
    interprets: ClassVar[bool] = True
    keeps_host: bool = False  # tensors that a solution leaves on the host are told apart from the GPU's

    @property
    def place(self) -> torch.device:
        return _PLACE

    def active(self) -> AbstractContextManager[object]:
        return CudaShim(self.place, self.keeps_host)

    def adopt(self) -> "Sim":
        fake_cuda_module(self.gpu)
        return replace(self, keeps_host=True)

    def move(self, model: torch.nn.Module) -> torch.nn.Module:
        with self.active():
            return model.to("cuda")
