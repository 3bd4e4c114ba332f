"""Handling SIGTERM and Ctrl-C, so that a run stops at a point where its work can be saved."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from trainers.run.concurrency import Result

POLL_SECONDS = 0.1


class StopRequest:
    """A record of whether a signal has asked the run to stop. The code that holds it chooses when to obey."""

    signal: int | None = None

    def request(self, number: int, _: object = None) -> None:
        """Record a signal. A second Ctrl-C raises at once."""
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def check(self) -> None:
        """If a signal has come, exit with that signal's usual exit code."""
        if self.signal:
            raise SystemExit(128 + self.signal)

    async def interruptible(self, work: Awaitable[Result]) -> Result:
        """Await `work`. If a signal comes first, cancel the work and exit."""
        task = asyncio.ensure_future(work)
        while not (task.done() or self.signal):
            await asyncio.wait([task], timeout=POLL_SECONDS)
        if self.signal:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)  # the signal may have ended a server as well
        self.check()
        return task.result()


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Within this block, SIGTERM and Ctrl-C only set the `StopRequest` that it yields."""
    stop = StopRequest()
    before = {number: signal.signal(number, stop.request) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run_interruptibly(work: Awaitable[Result]) -> Result:
    """Like `asyncio.run`, but SIGTERM or Ctrl-C cancels the work, lets it clean up, and exits."""
    with deferred_stop() as stop:
        return asyncio.run(stop.interruptible(work))


def exit_on_sigterm() -> None:
    """Turn SIGTERM into `SystemExit`, so that servers and workers are shut down on the way out."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
