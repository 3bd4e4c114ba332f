"""Builds launchers ahead of time. Triton 3.6 would build one with gcc when it first loads a kernel onto a GPU."""

from contextlib import suppress
from subprocess import CalledProcessError
from typing import Any

from triton.backends.nvidia import driver

NEEDS_LAUNCHERS = hasattr(driver, "make_launcher")  # later versions have one for all kernels


def build_launcher(compiled: Any) -> None:
    """Put a kernel's C launcher in Triton's cache, so that no GPU waits for gcc.

    This needs the driver's library, but no GPU. If that library or gcc is missing, the runner that has the GPU builds
    the launcher.
    """
    with suppress(AssertionError, CalledProcessError, ImportError, OSError, RuntimeError):
        driver.CudaLauncher(compiled.src, compiled.metadata)
