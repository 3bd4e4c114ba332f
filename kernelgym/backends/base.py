"""The interface between a runner and a kernel language."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

import torch

from kernelgym.devices.gpus import Gpu
from rewards.evidence import Binary, Launch, Op, OpKind


class Launching(Enum):
    COMPILE_ONLY = auto()
    SAMPLE = auto()  # on meta tensors: a few programs and iterations stand for all
    INTERPRET = auto()
    NATIVE = auto()


@dataclass(frozen=True)
class Mode:
    """How a runner treats launches."""

    launching: Launching
    interpreter_seconds: float = math.inf  # seconds of interpreting, after which no further program starts
    # Kernels that were compiled at the task's full size, each with the autotune config that won there. At a shrunk size
    # they need no compiler, and that config is the one to check.
    precompiled: Mapping[str, str] = field(default_factory=dict)
    for_gpu: bool = False  # a GPU will launch what is compiled, so whatever else that takes is built too


class OutOfBoundsError(Exception):
    """A kernel touched memory outside its tensors."""


class UnsupportedError(Exception):
    """The kernel compiled, but the interpreter cannot run it."""


class InterpreterLimitError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__("it has too many programs for the simulator")


@dataclass
class Work:
    """What one launch did. Bytes are counted by storage, repeats included."""

    loaded: dict[torch.UntypedStorage, float] = field(default_factory=dict)
    stored: dict[torch.UntypedStorage, float] = field(default_factory=dict)
    cache_bytes: float = 0
    flops: float = 0
    tensor_flops: float = 0
    launch: Launch | None = None

    def as_op(self, name: str) -> Op:
        # The cache is taken to absorb every repeat.
        traffic = sum(min(count, storage.nbytes()) for storage, count in (*self.loaded.items(), *self.stored.items()))
        traffic, cached, flops, tensor_flops = map(round, (traffic, self.cache_bytes, self.flops, self.tensor_flops))
        return Op(name, OpKind.KERNEL, (), (), traffic, cached, flops, tensor_flops, launch=self.launch)


class Observer(Protocol):
    """What a backend reports to."""

    knocked_out: bool
    checks_bounds: bool
    recording: bool

    def launch(self, name: str, grid: object, tensors: Iterable[torch.Tensor], run: Callable[[], Work | None]) -> None:
        """Call `run`, which returns what the kernel did if that is known."""
        ...

    def call(self, name: str, arguments: object, run: Callable[[], Any]) -> Any:
        """Call `run`, which may mix kernels that cannot be seen with PyTorch's operators, and return its result."""
        ...

    def tuning(self) -> AbstractContextManager[None]: ...

    def storages(self) -> list[torch.UntypedStorage]: ...


@dataclass(frozen=True)
class BuildFailure:
    message: str
    line: int | None


class Backend(ABC):
    @abstractmethod
    def warm(self) -> None:
        """In the fork server: pay the costs of first use, without touching CUDA."""

    def readable(self) -> tuple[Path, ...]:
        """What its runners must be able to read, beyond the system's programs and libraries."""
        return ()

    @abstractmethod
    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """In a runner: take over launches. Time spent inside `building()` counts against the build limit."""

    def precompiled(self) -> dict[str, str]:
        """From now on, take the kernels that were compiled so far as `Mode.precompiled`, and return them."""
        return {}

    @abstractmethod
    def binary(self) -> Binary:
        """What has been built so far."""

    @abstractmethod
    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        """What the compiler objected to, if `error` came from it."""
