"""The admission queue, which stands between the routes and the pool. It runs on the server's event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from kernelgym.config import GraderConfig
from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.pool.base import BasePool
from kernelgym.service.contract import RULE_FAILED
from kernelgym.service.errors import HttpError
from kernelgym.service.metrics import TIERS, Metrics
from kernelgym.tasks import Task
from rewards.plugins import PluginError
from rewards.verdict import Status, Verdict

Result = TypeVar("Result", Verdict, ToolResult)
log = logging.getLogger(__name__)
STOPPING = "The service is shutting down."
PARSERS = 16


class AdmissionQueue:
    """Passes submissions to the pool while there is room, and refuses them when it is full or draining.

    `max_queue` must be at most the pool's, so that no submission waits inside the pool for room.
    """

    def __init__(self, pool: BasePool, grader: GraderConfig, max_queue: int) -> None:
        self.grader, self.metrics, self.draining = grader, Metrics(pool), False
        self._pool, self._max_queue = pool, max_queue
        self._open: dict[bool, set[asyncio.Future[Any]]] = {False: set(), True: set()}  # by `evaluation`
        self._last_verdict = 0.0
        self._parsers = ThreadPoolExecutor(PARSERS)

    def submit(self, task: Task, reply: str, evaluation: bool, screen: bool = False) -> asyncio.Future[Verdict]:
        """Submit a reply, or raise a 429 or a 503. The future can be cancelled."""
        return self._admit(partial(self._pool.submit, task, reply, evaluation=evaluation, screen=screen), evaluation)

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str, script: str, evaluation: bool
    ) -> asyncio.Future[ToolResult]:
        """Submit a tool call, which takes a place in the queue as a reply does."""
        return self._admit(
            partial(self._pool.run_tool, task, kind, solution, script, evaluation=evaluation), evaluation
        )

    def _admit(self, submit: Callable[[], Future[Result]], evaluation: bool) -> asyncio.Future[Result]:
        if self.draining:
            raise HttpError(503, STOPPING)
        if len(futures := self._open[evaluation]) >= self._max_queue:
            self.metrics.overflows.inc()
            raise HttpError(429, f"The queue is full: pool.max_queue is {self._max_queue}.")
        futures.add(future := asyncio.create_task(self._grade(submit)))
        future.add_done_callback(futures.discard)
        future.add_done_callback(partial(self._count, time.monotonic()))
        return future

    async def _grade(self, submit: Callable[[], Future[Result]]) -> Result:
        """Submit on a thread, since the pool parses the reply, and a long one takes seconds."""
        submitted = self._parsers.submit(submit)
        try:
            return await asyncio.wrap_future(await asyncio.wrap_future(submitted))
        except asyncio.CancelledError:
            submitted.add_done_callback(lambda done: done.cancelled() or done.exception() or done.result().cancel())
            raise

    def check_health(self) -> None:
        """Raise a 503 if no submission could be graded now."""
        if self.draining:
            raise HttpError(503, STOPPING)
        figures = self.metrics.read()
        limit = self.grader.timeout + self.grader.build_timeout + self.grader.task_seconds
        for tier in TIERS:
            usable = sum(figures[f"{tier}_{state}"] for state in ("starting", "idle", "busy"))
            if figures[f"{tier}_aside"] and not usable:
                raise HttpError(503, f"All {tier} are quarantined. The service's log says why.")
            if (seconds := figures[f"{tier}_all_busy_seconds"]) > limit:
                raise HttpError(503, f"All {tier} are stuck: each has had its job for {seconds:.0f} seconds or more.")

    async def drain(self, seconds: float, linger: float) -> None:
        """Take no more, and finish what can be finished in time. Clients get `linger` seconds to fetch results."""
        self.draining = True
        if futures := self._open[False] | self._open[True]:
            await asyncio.wait(futures, timeout=seconds)
        self.abandon()
        await asyncio.sleep(max(self._last_verdict + linger - time.monotonic(), 0))

    def abandon(self) -> None:
        """Cancel every submission that has no verdict yet."""
        for future in self._open[False] | self._open[True]:
            future.cancel()

    def _count(self, started: float, future: asyncio.Future[Result]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            log.error("The grader raised an error.", exc_info=error)
        self._last_verdict = time.monotonic()
        if isinstance(result := Verdict(status=Status.INFRA_ERROR) if error else future.result(), Verdict):
            self.metrics.verdicts.labels(result.status).inc()
            self.metrics.seconds.observe(self._last_verdict - started)


def failure_of(future: asyncio.Future[Result]) -> HttpError | None:
    """Return the error for an ended future that has no result to give, because the service failed or stopped."""
    if future.cancelled() or not future.done():  # one that is being cancelled is not done yet
        return HttpError(503, STOPPING)
    if isinstance(error := future.exception(), PluginError):  # asking again would not help
        return HttpError(RULE_FAILED, str(error))
    if error:
        return HttpError(503, f"The grader failed: it raised {type(error).__name__}. The service's log has more.")
    verdict = result.failure if isinstance(result := future.result(), ToolResult) else result
    return HttpError(503, verdict.feedback) if verdict and verdict.status is Status.INFRA_ERROR else None
