"""The service's life: start the pool, answer, and drain."""

import asyncio
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from kernelgym.config import GraderConfig, ServeConfig
from kernelgym.errors import InfraError
from kernelgym.files import DATA
from kernelgym.pool.pool import Pool
from kernelgym.pool.start import check_address, open_pool
from kernelgym.service.app import make_app
from kernelgym.service.desk import Desk
from kernelgym.service.gate import Access
from kernelgym.service.listener import listen, url_of
from kernelgym.tasks import Task

DRAIN_SECONDS = 120
LINGER_SECONDS = 2  # the release's client asks for a result again once it has been sent
KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or a request could meet one that is just closing
SPARE_FILES = 1024


class Server(uvicorn.Server):
    """It listens while it drains: to uvicorn's own way of stopping, a client that polls would lose its result."""

    def __init__(self, desk: Desk, access: Access) -> None:
        config = uvicorn.Config(
            make_app(desk, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LINGER_SECONDS,
        )
        super().__init__(config)
        self._desk = desk
        self._draining: asyncio.Task[None] | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def stop(self) -> None:
        """The second call gives up on what is not graded yet."""
        if self._draining:
            self._desk.abandon()
        self._draining = self._draining or asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        await self._desk.drain(DRAIN_SECONDS, LINGER_SECONDS)
        self.should_exit = True


def serve(config: ServeConfig, host: str, port: int, no_token: bool) -> None:
    check_address(config.pool)
    listener, access = listen(host, port, no_token)
    _allow_connections(2 * config.pool.max_queue)
    with listener, open_pool(config.pool, grader := _with_free_baseline(config), config.seed) as pool:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # in place of Ray's handler
        desk = Desk(pool, _proven(pool, grader), config.pool.max_queue)
        asyncio.run(_run(Server(desk, access), listener, desk.grader))


async def _run(server: Server, listener: socket.socket, grader: GraderConfig) -> None:
    def stop() -> None:
        print("Finishing what has been submitted. A second signal stops at once.", file=sys.stderr, flush=True)
        server.stop()

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop)
    url = url_of(listener)
    print(f"Serving at {url}, on the '{grader.device}' device. The routes are described at {url}/docs", flush=True)
    await server.serve([listener])


def _with_free_baseline(config: ServeConfig) -> GraderConfig:
    """On `sim` the second baseline is only an estimate, and with it no client's choice has to be refused."""
    from kernelgym.devices.select import local_gpus  # brings torch, which a refused address must not wait for

    grader = config.grader
    falls_back = grader.device == "auto" and grader.may_use_gpu and not (config.pool.address or local_gpus())
    if (grader.device == "sim" or falls_back) and "baseline" not in grader.model_fields_set:
        return grader.model_copy(update={"baseline": "both"})
    return grader


def _proven(pool: Pool, grader: GraderConfig) -> GraderConfig:
    """Wait until a worker answers, and learn from it what `auto` became."""
    verdict = pool.submit(Task.from_file(DATA / "examples" / "task.py"), "").result()
    if not verdict.status.scored:
        raise InfraError(verdict.feedback)
    pool.metrics()  # that was no client's submission
    return grader.model_copy(update={"device": verdict.device})


def _allow_connections(count: int) -> None:
    """Each submission holds a connection. At the usual limit of 1,024 they would leave the grader no file."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count + SPARE_FILES, hard)), hard))
