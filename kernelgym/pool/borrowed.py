"""One user's share of a pool that several use."""

import threading
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from rewards.verdict import Verdict

Result = TypeVar("Result")


class BorrowedPool(BasePool):
    """Passes work on to an open pool. Closing it cancels only that work, and leaves the pool open."""

    def __init__(self, pool: BasePool) -> None:
        self._pool, self._lock, self._closed = pool, threading.Lock(), False
        self._waiting: list[Future[Any]] = []

    def submit(self, task: Task, reply: str, *, evaluation: bool = False, screen: bool = False) -> Future[Verdict]:
        return self._watch(self._pool.submit(task, reply, evaluation=evaluation, screen=screen))

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str = "", script: str = "", *, evaluation: bool = False
    ) -> Future[ToolResult]:
        return self._watch(self._pool.run_tool(task, kind, solution, script, evaluation=evaluation))

    def metrics(self) -> dict[str, float]:
        return self._pool.metrics()

    def close(self) -> None:
        with self._lock:
            self._closed, waiting = True, self._waiting
        for future in waiting:
            future.cancel()

    def _watch(self, future: Future[Result]) -> Future[Result]:
        with self._lock:
            if not self._closed:
                self._waiting = [*(other for other in self._waiting if not other.done()), future]
                return future
        future.cancel()
        raise CancelledError
