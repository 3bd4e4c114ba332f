"""The CPU time of a process and all that it goes on to start, whether or not anything waits for those."""

import ctypes
import os
import struct

from kernelgym import UserError

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_SOFTWARE, _TASK_CLOCK = 1, 1
_INHERIT, _EXCLUDE_KERNEL = 1 << 1, 1 << 5  # the second needs no privilege, and this clock counts the kernel anyway
_ATTRIBUTES = struct.Struct("IIQ24xQ16x")


class CpuClock:
    """Linux's task clock for a tree of processes. The fork server reaps no child, so `getrusage` would miss most."""

    def __init__(self, pid: int) -> None:
        attributes = _ATTRIBUTES.pack(_SOFTWARE, _ATTRIBUTES.size, _TASK_CLOCK, _INHERIT | _EXCLUDE_KERNEL)
        number = _PERF_EVENT_OPEN.get(os.uname().machine, -1)
        self._fd = ctypes.CDLL(None, use_errno=True).syscall(number, attributes, pid, -1, -1, 0)
        if self._fd < 0:
            raise UserError(f"CPU time needs perf_event_open, which failed: {os.strerror(ctypes.get_errno())}.")

    def seconds(self) -> float:
        return int.from_bytes(os.read(self._fd, 8), "little") / 1e9

    def close(self) -> None:
        os.close(self._fd)
