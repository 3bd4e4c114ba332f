"""A runner's parent process. It enforces the resource limits, and ends every process that the runner started.

A referee's process has a supervisor too, which treats it as a runner.
"""

import json
import os
import select
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil

from kernelgym.runner import linux
from kernelgym.runner.sandbox import Sandbox
from kernelgym.runner.scratch import is_overfull
from kernelgym.runner.wire import CAP, PAUSE, RESUME, ExitStatus

POLL_SECONDS = 0.1
MAX_PROCESSES = 64
LISTS_CHILDREN = Path("/proc/thread-self/children").exists()


def supervise(referee_fd: int, channel: int, scratch: Path, box: Sandbox, serve: Callable[[], None]) -> None:
    """Run `serve` in a child until it ends, exceeds a limit, or the referee closes `referee_fd`. Report its exit."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    linux.adopt_orphans()
    for fd in (referee_fd, channel):
        os.set_inheritable(fd, False)
    init = box.unshare()
    runner = os.fork()
    if runner == 0:
        try:
            os.setsid()  # a signal to its own group would reach us, whatever the namespace
            os.close(referee_fd)
            if init:
                os.close(init.keepalive)
            linux.die_with_parent()
            serve()
        finally:
            os._exit(1)
    os.close(channel)
    excess = _watch(referee_fd, runner, scratch, init.pid if init else None)
    os.kill(runner, signal.SIGKILL)
    if init:
        os.kill(init.pid, signal.SIGKILL)  # the kernel ends the whole namespace with it
    code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
    _end_descendants(scan=not init)
    how = f"exited with code {code}" if code >= 0 else f"crashed ({signal.strsignal(-code)})"
    with suppress(OSError):
        os.write(referee_fd, json.dumps(ExitStatus(excess, None) if excess else ExitStatus(how, code)).encode())
    os.close(referee_fd)  # the worker waits for this, and exiting takes longer


def _watch(referee_fd: int, runner: int, scratch: Path, init: int | None) -> str | None:
    """Poll the runner until it must end, and return the limit that it exceeded, if any.

    The memory limit arrives with the solution. Until then, and while paused, this sleeps and so disturbs no timing.
    """
    cap, excess = os.read(referee_fd, CAP.size), None
    while cap and not excess:
        if select.select([referee_fd], [], [], POLL_SECONDS)[0]:
            if os.read(referee_fd, 1) != PAUSE or not _freeze(referee_fd, init):
                break
        elif os.waitid(os.P_PID, runner, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            break
        else:
            excess = _excess(scratch, *CAP.unpack(cap))
    return excess


def _freeze(referee_fd: int, init: int | None) -> bool:
    """Stop the runner and all that it started until the next message. Return whether that lets them go on."""
    stopped = set[int]()
    while running := set(descendants()) - stopped - {init}:
        _signal(running, signal.SIGSTOP)
        if len(stopped := stopped | running) > MAX_PROCESSES:
            return False
    with suppress(OSError):
        if os.read(referee_fd, 1) == RESUME:
            _signal(stopped, signal.SIGCONT)
            return True
    return False


def _signal(processes: Iterable[int], number: signal.Signals) -> None:
    for pid in processes:
        with suppress(OSError):
            os.kill(pid, number)


def _excess(scratch: Path, memory_bytes: float, arena_bytes: int) -> str | None:
    family = descendants()
    if len(family) > MAX_PROCESSES:
        return f"started more than {MAX_PROCESSES} processes"
    resident = 0
    for pid in family:
        with suppress(psutil.Error):
            resident += psutil.Process(pid).memory_info().rss
    if resident > memory_bytes + arena_bytes:
        return f"used more than {memory_bytes / 2**30:g} GB of host memory"
    return "wrote too much to its scratch folder" if is_overfull(scratch) else None


def descendants() -> list[int]:
    """List this process's descendants. psutil would read every process, which on a large machine outlasts a poll."""
    if not LISTS_CHILDREN:
        return [process.pid for process in psutil.Process().children(recursive=True)]
    family = [os.getpid()]
    for pid in islice(family, MAX_PROCESSES + 1):  # or a fork bomb could keep it going
        with suppress(OSError):  # it has just ended
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    family += set(map(int, (thread / "children").read_bytes().split())).difference(family)
    return family[1:]


def _end_descendants(scan: bool) -> None:
    with suppress(ChildProcessError):
        while True:
            _signal(descendants() if scan else (), signal.SIGKILL)
            os.wait()
