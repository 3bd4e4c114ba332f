"""Triton 3.6 builds a C launcher for each kernel's signature, with gcc, when it first loads the kernel onto a GPU."""

from contextlib import suppress
from subprocess import CalledProcessError
from typing import Any

from triton.backends.nvidia import driver

NEEDS_LAUNCHERS = hasattr(driver, "make_launcher")  # later versions have one for all kernels


def build_launcher(compiled: Any) -> None:
    """Put it in Triton's cache, so that no GPU waits for it. This takes the driver's library, but no GPU.

    Where that library or gcc is missing, the runner that has the GPU builds it.
    """
    with suppress(AssertionError, CalledProcessError, ImportError, OSError, RuntimeError):
        driver.CudaLauncher(compiled.src, compiled.metadata)
