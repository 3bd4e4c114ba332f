"""What TileLang and CuTe DSL share: their kernels are compiled to machine code, which only a GPU can run."""

import hashlib
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from triton import knobs

from kernelgym.backends.base import Backend, Launching, Mode, Observer
from kernelgym.devices.gpus import Gpu
from rewards.evidence import Binary
from rewards.verdict import KernelResources

_USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")


class NativeBackend(Backend):
    """A backend that reports each call of a compiled program as one launch. With no GPU, a call does nothing."""

    def __init__(self) -> None:
        self._kernels: dict[str, KernelResources] = {}
        self._builds, self._builds_lock = 0, threading.Lock()

    def install(
        self, mode: Mode, gpu: Gpu, observer: Observer, building: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._runs, self._gpu, self._observer = mode.launching is Launching.NATIVE, gpu, observer
        self._new_build = building

    def binary(self) -> Binary:
        return Binary(tuple(self._kernels.values()))

    def _note_built(self, kernels: Iterable[KernelResources], files: frozenset[Path]) -> None:
        """Add kernels that were written in `files` to `binary()`, unless they are a library's.

        A profile counts the time of every kernel that is named there as the solution's own.
        """
        if not self._observer.is_imported(files):
            self._kernels |= {kernel.name: kernel for kernel in kernels}

    @contextmanager
    def _building(self) -> Iterator[None]:
        """A context that counts against the build limit. It may be nested, and entered by several threads."""
        with self._builds_lock:
            if not self._builds:
                self._build = self._new_build()
                self._build.__enter__()
            self._builds += 1
        try:
            yield
        finally:
            with self._builds_lock:
                self._builds -= 1
                if not self._builds:
                    self._build.__exit__(None, None, None)

    def _launch(
        self, name: str, files: frozenset[Path], tensors: Iterable[torch.Tensor], run: Callable[[], None]
    ) -> None:
        """Launch a program whose kernels were written in `files`, and which may read and write `tensors`."""
        observer = self._observer
        if not self._runs:
            return
        if observer.is_imported(files):
            with observer.importing():
                observer.launch(name, "", tensors, run)
        elif not observer.knocked_out:
            observer.launch(name, "", tensors, run)


def cached_build(inputs: str, file_name: str, build: Callable[[], bytes]) -> bytes:
    """Build something from `inputs`, unless the build cache, which travels from a compiler to a GPU, has it."""
    file = Path(os.environ["TORCH_EXTENSIONS_DIR"], hashlib.sha256(inputs.encode()).hexdigest()[:32], file_name)
    if not file.exists():
        built = build()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(built)
        return built
    return file.read_bytes()


def kernels_in(binary: bytes) -> list[KernelResources]:
    """The kernels of a cubin or a fatbin. Their shared memory is only that of a fixed size."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(binary)
        listing = subprocess.run([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], capture_output=True, text=True)
    found = _USAGE.findall(listing.stdout)
    return [KernelResources(name, int(registers), int(stack), int(shared)) for name, registers, stack, shared in found]
