"""SIGTERM and Ctrl-C. While there is something to save, they wait for a moment at which it can be."""

import asyncio
import signal
import sys
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
POLL_SECONDS = 0.1


class Stopped(SystemExit):
    """Ends the program with the signal's usual exit code."""


class StopRequest:
    signal: int | None = None

    def request(self, number: int, _: object = None) -> None:
        if self.signal and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.signal = number

    def check(self) -> None:
        if self.signal:
            raise Stopped(128 + self.signal)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        before = {number: signal.signal(number, self.request) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            self.signal = None
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Like `asyncio.run`, but a request cancels the work and raises `Stopped`."""

        async def watch() -> Result | None:
            task = asyncio.ensure_future(work)
            while not (task.done() or self.signal):
                await asyncio.wait([task], timeout=POLL_SECONDS)
            if not self.signal:
                return task.result()
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)  # the signal may have ended a server as well
            return None

        result = asyncio.run(watch())
        self.check()
        return result  # type: ignore[return-value]


stop = StopRequest()


def exit_on_sigterm() -> None:
    """So that servers and workers are ended on the way out."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))


async def together(works: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """All the results, or the first failure once the rest are cancelled."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
    return [task.result() for task in tasks]
