"""Ending processes when this one ends, even by SIGKILL."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

# It waits for its input to close. A process's descriptor, unlike its number, never comes to mean another.
_PROGRAM = """
import contextlib, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(descriptor), signal.SIGKILL)
"""
_reapers: list[subprocess.Popen[bytes]] = []  # each holds the pipe open


@contextmanager
def reaping() -> Iterator[None]:
    """Whatever is started inside the block, however indirectly, does not outlive this process."""
    before = set(psutil.Process().children(recursive=True))
    yield
    descriptors = []
    for process in set(psutil.Process().children(recursive=True)) - before:
        with suppress(OSError):
            descriptors.append(os.pidfd_open(process.pid))
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, *map(str, descriptors)]
    _reapers.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True))
    for descriptor in descriptors:
        os.close(descriptor)
