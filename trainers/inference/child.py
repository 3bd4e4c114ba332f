"""Starting a program that must end when this process does.

`Popen`'s `preexec_fn` could arrange that, but it can deadlock while other threads exist, as the pool's do. So a bare
Python runs this file, asks Linux for a signal on its parent's death, and then executes the program.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

_SET_PARENT_DEATH_SIGNAL = 1


def child_command(
    command: Sequence[str],
) -> list[str]:
    """Wrap `command` so that it gets SIGTERM when the calling thread ends."""
    return [sys.executable, "-IS", __file__, str(os.getpid()), *command]


def _become(command: list[str], parent: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the threads of a Ray that trains block it
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0)
    if os.getppid() == parent:  # or it has ended already, and no signal will come
        os.execvp(command[0], command)


if __name__ == "__main__":
    _become(sys.argv[2:], int(sys.argv[1]))
