"""Precompiles `torch/extension.h` once for each machine. Fork servers write it, and runners can only read it."""

import fcntl
import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from kernelgym.backends.extension.toolchain import cxx, cxx_command, run

NAME = "kernelgym_torch.h"
TEXT = "#include <torch/extension.h>\n"


def precompiled(cache: Path, flags: Sequence[str]) -> Path | None:
    """Return the precompiled header's folder, or None if it cannot be built.

    g++ ignores the precompiled header if a solution's flags do not match `flags`.
    """
    command = [*cxx_command(cuda=False), *flags]
    compiler = run([cxx(), *flags, "-dM", "-E", "-x", "c++", os.devnull])  # its macros name its version and the CPU
    folder = cache / hashlib.sha256(repr((command, compiler, torch.__version__)).encode()).hexdigest()[:16]
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Linux releases the lock if this process is killed
            if (folder / f"{NAME}.gch").exists() or _build(folder, command):
                return folder
    return None


def _build(folder: Path, command: list[str]) -> bool:
    for leftover in folder.glob("*.partial"):
        leftover.unlink()
    (folder / NAME).write_text(TEXT)
    partial = folder / f"{os.getpid()}.partial"
    built, _ = run([*command, "-x", "c++-header", NAME, "-o", partial], folder)
    if built:
        partial.rename(folder / f"{NAME}.gch")
    return built
