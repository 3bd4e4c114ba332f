"""The interface of a device. The referee makes one, and each runner gets a copy."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch

from kernelgym.devices.arena import Arena, HostArena
from kernelgym.devices.gpus import Gpu
from rewards.verdict import TimingSource

DTYPES = {None: None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Device(ABC):
    """A place to run kernels. Unless it is a `MeasuringDevice`, its times are estimated from traces.

    The defaults are for a device that keeps its tensors in the host's memory.
    """

    name: ClassVar[str]
    timing_source: ClassVar[TimingSource] = "estimated"
    interprets: ClassVar[bool] = False
    process_bytes: ClassVar[int] = 2**28  # an estimate of the memory that a referee's process takes before any tensor
    gpu: Gpu

    @property
    def place(self) -> torch.device:
        """Where this process keeps tensors."""
        return torch.device("cpu")

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """A context in which this thread's CUDA code runs on this device."""

    def runner_environment(self) -> dict[str, str]:
        """The environment variables that show a runner this device and no other."""
        return {"CUDA_VISIBLE_DEVICES": ""}

    def shown_alone(self) -> Self:
        """This device, as a process sees it under `runner_environment`."""
        return self

    @abstractmethod
    def adopt(self) -> "Device":
        """Set up a new runner's process, and return the device as that process sees it."""

    def move(self, model: torch.nn.Module) -> torch.nn.Module:
        """Move a model's parameters and buffers to this device."""
        return model.to(self.place)

    def generators(self) -> list[torch.Generator]:
        """The default random generators that a module on this device may draw from."""
        return [torch.default_generator]

    def new_arena(self, size: int) -> Arena:
        return HostArena.create(size)

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all work on the device, on every stream."""

    def release_memory(self) -> None:  # noqa: B027
        """Hand cached memory back, for another process to use."""

    def recover_memory(self) -> None:  # noqa: B027
        """Release memory after an error. The error's traceback holds tensors, in a reference cycle."""

    def memory_held_elsewhere(self) -> int | None:
        """The bytes in use outside this process's tensors, or None if the device has no memory of its own."""
        return None

    @contextmanager
    def creating(self, seed: int) -> Iterator[None]:
        """A context in which weights and inputs are made on the device itself, from `seed`."""
        states: Any = random.getstate(), np.random.get_state()  # a task may draw its sizes or inputs from these
        try:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            with self.place, self.active(), self.seeded(seed):
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the default generators, and leave the caller's random state as it was."""
        states = [(generator, generator.get_state()) for generator in self.generators()]
        try:
            for generator, _ in states:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)


@dataclass(frozen=True)
class MeasuringDevice(Device):
    """A device whose times come from a clock."""

    timing_source: ClassVar[TimingSource] = "measured"

    @abstractmethod
    def time(self, call: Callable[[], object]) -> float:
        """Time one call from a cold cache, in milliseconds, including all the work that the call started."""

    def uncharged_ms(self) -> float:
        """The milliseconds of work that `time` could not wait for. Call this once the outputs are copied."""
        return 0.0

    @abstractmethod
    def profile(self, call: Callable[[], object]) -> list[tuple[str, float]]:
        """Return the name and milliseconds of each kernel in one call, or nothing if the profiler fails."""


@contextmanager
def precision(tf32: bool) -> Iterator[None]:
    """Pin PyTorch's defaults (TF32 for convolutions alone), or TF32 for matrix products too."""
    cudnn: Any = torch.backends.cudnn
    before = matmul_uses_tf32(), cudnn.conv.fp32_precision == "tf32"
    _allow_tf32(matmul=tf32, convolution=True)
    try:
        yield
    finally:
        _allow_tf32(*before)


def matmul_uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def _allow_tf32(matmul: bool, convolution: bool) -> None:
    # PyTorch has two sets of switches and raises when they disagree. The old setters write both; the new getters
    # always work.
    torch.set_float32_matmul_precision("high" if matmul else "highest")
    torch.backends.cudnn.allow_tf32 = convolution
