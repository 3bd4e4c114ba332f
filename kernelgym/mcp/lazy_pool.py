"""A pool that opens at its first job, so that the server answers a client's handshake without waiting for workers."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kernelgym.errors import InfraError
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import CLOSE_SECONDS, BasePool
from kernelgym.tasks import Task
from rewards.verdict import Verdict


class LazyPool(BasePool):
    """Passes work on to the pool that `open_pool` gives. If that fails, the next job tries again."""

    def __init__(self, open_pool: Callable[[], BasePool]) -> None:
        self._open_pool, self._lock, self._closed = open_pool, threading.Lock(), False
        self._opening: Future[BasePool] | None = None
        self._opener = ThreadPoolExecutor(1)  # its thread lasts: Ray's processes end with the one that started them

    def submit(self, task: Task, reply: str, *, evaluation: bool = False, screen: bool = False) -> Future[Verdict]:
        return self._opened().submit(task, reply, evaluation=evaluation, screen=screen)

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str = "", script: str = "", *, evaluation: bool = False
    ) -> Future[ToolResult]:
        return self._opened().run_tool(task, kind, solution, script, evaluation=evaluation)

    def metrics(self) -> dict[str, float]:
        return self._opened().metrics()

    def close(self) -> None:
        with self._lock:
            self._closed, opening = True, self._opening
        if opening and wait([opening], CLOSE_SECONDS).done and not opening.exception():
            opening.result().close()

    def _opened(self) -> BasePool:
        with self._lock:
            if self._closed:
                raise InfraError("The server is stopping.")
            if not self._opening or (self._opening.done() and self._opening.exception()):
                self._opening = self._opener.submit(self._open_pool)
            opening = self._opening
        return opening.result()
