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
    """What a runner does when a solution launches a kernel."""

    COMPILE_ONLY = auto()
    SAMPLE = auto()  # on meta tensors: interpret a few programs and iterations, and scale their counts up
    INTERPRET = auto()
    NATIVE = auto()


@dataclass(frozen=True)
class Mode:
    """The settings for how a runner treats launches."""

    launching: Launching
    interpreter_seconds: float = math.inf  # seconds of interpreting, after which no further program starts
    # Kernels that were compiled at the task's full size, each with the autotune config that won there. At a shrunk size
    # they need no compiler, and that config is the one to check.
    precompiled: Mapping[str, str] = field(default_factory=dict)
    for_gpu: bool = False  # a GPU will launch what is compiled, so each kernel's launcher is built too
    thorough: bool = False  # a sample of a launch has more programs


class OutOfBoundsError(Exception):
    """A kernel touched memory outside its tensors."""


class UnsupportedError(Exception):
    """The kernel compiled, but the interpreter cannot run it."""


class InterpreterLimitError(UnsupportedError):
    """The interpreter used up its time budget before the launch had ended."""

    def __init__(self) -> None:
        super().__init__("it has too many programs for the simulator")


@dataclass
class Work:
    """The memory traffic and arithmetic of one launch. Bytes are counted by storage, repeats included."""

    loaded: dict[torch.UntypedStorage, float] = field(default_factory=dict)
    stored: dict[torch.UntypedStorage, float] = field(default_factory=dict)
    cache_bytes: float = 0
    flops: float = 0
    tensor_flops: float = 0
    launch: Launch | None = None

    def as_op(self, name: str) -> Op:
        # Repeated accesses are assumed to hit the cache, so they add no traffic.
        traffic = sum(min(count, storage.nbytes()) for storage, count in (*self.loaded.items(), *self.stored.items()))
        traffic, cached, flops, tensor_flops = map(round, (traffic, self.cache_bytes, self.flops, self.tensor_flops))
        return Op(name, OpKind.KERNEL, (), (), traffic, cached, flops, tensor_flops, launch=self.launch)


class Observer(Protocol):
    """The interface through which a backend reports launches. `Tracer` implements it."""

    knocked_out: bool
    checks_bounds: bool
    recording: bool
    launches: list[str]  # so far in this forward pass

    def launch(self, name: str, grid: object, tensors: Iterable[torch.Tensor], run: Callable[[], Work | None]) -> None:
        """Launch a kernel by calling `run`, which returns the kernel's work if that is known."""
        ...

    def call(self, name: str, arguments: object, run: Callable[[], Any]) -> Any:
        """Call an extension's function through `run`, and return its result.

        The function may mix PyTorch's operators with kernels that cannot be observed.
        """
        ...

    def is_imported(self, files: frozenset[Path]) -> bool:
        """Whether a kernel whose source is in these files is a library's, and not the solution's."""
        ...

    def importing(self) -> AbstractContextManager[None]:
        """A context in which this thread's launches are a library's work."""
        ...

    def tuning(self) -> AbstractContextManager[None]: ...

    def storages(self) -> list[torch.UntypedStorage]: ...


@dataclass(frozen=True)
class BuildFailure:
    """A compiler's error message, with the line of the solution if that is known."""

    message: str
    line: int | None


class Backend(ABC):
    """A kernel language's part of a runner. It builds the solution's kernels and reports their launches."""

    @abstractmethod
    def warm(self) -> None:
        """Pay the costs of first use once, in the fork server. This must not touch CUDA."""

    def readable(self) -> tuple[Path, ...]:
        """The paths that this backend's runners must be able to read, beyond the system's programs and libraries."""
        return ()

    @abstractmethod
    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Hook launches in a runner. Time spent inside `building()` counts against the build limit."""

    def next_workload(self, mode: Mode) -> None:  # noqa: B027
        """Take the limits and the precompiled kernels of a mode that launches as the installed one does."""

    def precompiled(self) -> dict[str, str]:
        """Return the kernels that were compiled so far, and treat them as `Mode.precompiled` from now on."""
        return {}

    def simulate_script(self) -> None:  # noqa: B027
        """Replace the language's own timing helpers, before a scratch script runs on the simulator."""

    def hint(self, message: str) -> str | None:
        """Return advice on an error with this message, if the language has any."""
        return None

    @abstractmethod
    def binary(self) -> Binary:
        """Describe the kernels that have been built so far."""

    @abstractmethod
    def build_failure(self, error: BaseException, source: str) -> BuildFailure | None:
        """Return the compiler's message if `error` came from the compiler, and otherwise None."""
