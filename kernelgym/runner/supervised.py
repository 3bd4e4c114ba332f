"""The handle on a process that was forked from the fork server, and on its supervisor."""

import json
import socket
from contextlib import suppress
from pathlib import Path

from kernelgym.runner.scratch import remove
from kernelgym.runner.wire import CAP, PAUSE, RESUME, Cap, ExitStatus

STOP_SECONDS = 60


class Supervised:
    """A connection to a runner or to a referee's process. Only the handle that made the `folder` is given it."""

    def __init__(self, channel: socket.socket, supervisor: socket.socket, folder: Path | None) -> None:
        self.channel, self._supervisor, self.folder = channel, supervisor, folder
        self._exit_status: ExitStatus | None = None
        self._paused = False

    def descriptors(self) -> list[int]:
        return [self.channel.fileno(), self._supervisor.fileno()]

    def limit(self, cap: Cap) -> None:
        """Make the supervisor start to watch the process."""
        self._supervisor.sendall(CAP.pack(*cap))

    def pause(self) -> None:
        with suppress(OSError):  # the next use of the channel finds that the process has ended
            self._paused = bool(self._supervisor.send(PAUSE))

    def resume(self) -> None:
        with suppress(OSError):
            self._paused = self._paused and not self._supervisor.send(RESUME)

    def interrupt(self) -> None:
        """Ask the supervisor to end the process, without waiting. Any thread may call this."""
        with suppress(OSError):  # the supervisor may be gone already, with its exit report still unread
            self._supervisor.shutdown(socket.SHUT_WR)

    def stop(self) -> ExitStatus:
        """End the process, and say how it ended."""
        if self._exit_status is None:
            self._supervisor.settimeout(STOP_SECONDS)
            self.interrupt()
            try:
                self._exit_status = ExitStatus(*json.loads(self._supervisor.recv(4096)))
            except (OSError, ValueError):
                self._exit_status = ExitStatus("", None)
        return self._exit_status

    def close(self) -> None:
        self.stop()
        self.channel.close()
        self._supervisor.close()
        if self.folder:
            remove(self.folder)
