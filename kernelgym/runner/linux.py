"""The system calls that Python 3.11 does not wrap."""

import ctypes
import os
import re
import signal
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
NEW_MOUNTS, NEW_IPC, NEW_USER, NEW_PID, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC, REMOUNT, BIND, RECURSIVE, PRIVATE = 1, 2, 4, 8, 32, 4096, 16384, 1 << 18
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 1, 36, 38
_AMBIENT, _RAISE, _CAP_LEASE = 47, 2, 28
_KEYCTL, _JOIN_SESSION_KEYRING = {"x86_64": 250, "aarch64": 219}, 1
_COLLAPSE = 25
_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
_CAPABILITY_VERSION_3 = 0x20080522


def _call(name: str, *args: object) -> None:
    if getattr(_libc, name)(*args) != 0:
        raise OSError(ctypes.get_errno(), f"{name}{args}: {os.strerror(ctypes.get_errno())}")


def _prctl(option: int, value: int, second: int = 0) -> None:
    _call("prctl", option, *map(ctypes.c_ulong, (value, second, 0, 0)))


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def flush_c_streams() -> None:
    """Write out what C code has printed."""
    _libc.fflush(None)


def unshare(flags: int) -> None:
    _call("unshare", flags)


def mount(source: str | Path, target: str | Path, flags: int = 0, filesystem: str | None = None) -> None:
    kind = filesystem.encode() if filesystem else None
    _call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)


def gather_huge_pages() -> None:
    """Move this process's memory into 2 MB pages, which needs Linux 6.1.

    A fork copies an entry for each page, so it then takes a quarter of the time.
    """
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _COLLAPSE)


def keep_freed_memory() -> None:
    """Make malloc reuse freed memory, as a GPU's allocator does, and never return it to the system."""
    _libc.mallopt(_TRIM_THRESHOLD, -1)
    _libc.mallopt(_MMAP_MAX, 0)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    _prctl(_SET_PDEATHSIG, by)


def current_core() -> int:
    return int(_libc.sched_getcpu())


def adopt_orphans() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def leave_session_keyring() -> None:
    """Take a new, empty session keyring. Where a container forbids this, it forbids all use of keyrings."""
    if number := _KEYCTL.get(os.uname().machine):
        _libc.syscall(number, _JOIN_SESSION_KEYRING, None)


def pass_on_a_capability() -> None:
    """Let the programs that this process runs keep one harmless capability. A process without it cannot trace them."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    sets[2] |= 1 << _CAP_LEASE  # the inheritable set
    _call("capset", header, sets)
    _prctl(_AMBIENT, _RAISE, _CAP_LEASE)


def drop_capabilities() -> None:
    """Drop all capabilities for good, so that no program that this process runs gets any back."""
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())
