"""Takes submissions while there is room, and turns each failure of ours into a 503. It lives on the event loop."""

import asyncio
import logging
import time
from functools import partial

from kernelgym.config import GraderConfig
from kernelgym.pool.pool import Pool
from kernelgym.service.metrics import Metrics
from kernelgym.service.refusal import Refusal
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

log = logging.getLogger(__name__)
Ticket = asyncio.Future[Verdict]
STOPPING = "The service is shutting down."


class Desk:
    """`max_queue` must be at most the pool's, or the pool would hold up the event loop."""

    def __init__(self, pool: Pool, grader: GraderConfig, max_queue: int) -> None:
        self.grader, self.metrics, self.draining = grader, Metrics(pool), False
        self._pool, self._max_queue = pool, max_queue
        self._open: dict[bool, set[Ticket]] = {False: set(), True: set()}  # of training, and of evaluation
        self._last_verdict = 0.0

    def submit(self, task: Task, reply: str, evaluation: bool) -> Ticket:
        """The ticket can be cancelled."""
        if self.draining:
            raise Refusal(503, STOPPING)
        if len(lane := self._open[evaluation]) >= self._max_queue:
            self.metrics.overflows.inc()
            raise Refusal(429, f"The queue is full: pool.max_queue is {self._max_queue}.")
        lane.add(ticket := asyncio.wrap_future(self._pool.submit(task, reply, evaluation=evaluation)))
        ticket.add_done_callback(lane.discard)
        ticket.add_done_callback(partial(self._count, time.monotonic()))
        return ticket

    def check_health(self) -> None:
        if self.draining:
            raise Refusal(503, STOPPING)
        figures = self.metrics.read()
        for tier in "workers", "compilers":
            usable = sum(figures[f"{tier}_{state}"] for state in ("starting", "idle", "busy"))
            if figures[f"{tier}_aside"] and not usable:
                raise Refusal(503, f"All {tier} are set aside. The service's log says why.")

    async def drain(self, seconds: float, linger: float) -> None:
        """Take no more, and finish what can be finished in time. Clients get `linger` seconds to fetch results."""
        self.draining = True
        if tickets := self._open[False] | self._open[True]:
            await asyncio.wait(tickets, timeout=seconds)
        self.abandon()
        await asyncio.sleep(max(self._last_verdict + linger - time.monotonic(), 0))

    def abandon(self) -> None:
        for ticket in self._open[False] | self._open[True]:
            ticket.cancel()

    def _count(self, started: float, ticket: Ticket) -> None:
        if ticket.cancelled():
            return
        if error := ticket.exception():
            log.error("The grader raised an error.", exc_info=error)
        self._last_verdict = time.monotonic()
        self.metrics.verdicts.labels(Status.INFRA_ERROR if error else ticket.result().status).inc()
        self.metrics.seconds.observe(self._last_verdict - started)


def redeem(ticket: Ticket) -> Verdict:
    """A finished ticket's verdict, unless it was we who failed."""
    if ticket.cancelled():
        raise Refusal(503, STOPPING)
    if error := ticket.exception():
        raise Refusal(503, f"The grader failed: it raised {type(error).__name__}. The service's log has more.")
    verdict = ticket.result()
    if verdict.status is Status.INFRA_ERROR:
        raise Refusal(503, verdict.feedback)
    return verdict
