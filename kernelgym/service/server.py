"""The service's life: listen, start the pool, answer, and drain."""

import asyncio
import ipaddress
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from kernelgym.config import GraderConfig, ServeConfig
from kernelgym.errors import InfraError, UserError
from kernelgym.files import DATA
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import check_address, open_pool
from kernelgym.service.admission import AdmissionQueue
from kernelgym.service.app import make_app
from kernelgym.service.auth import Access
from kernelgym.service.connection import Connection
from kernelgym.service.contract import TOKEN_VARIABLE, read_token
from kernelgym.tasks import Task

BACKLOG = 2048
DRAIN_SECONDS = 120
LINGER_SECONDS = 2  # the release's client asks for a result again once it has been sent
KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, or a request could meet one that is just closing
SPARE_FILES = 1024


class Server(uvicorn.Server):
    """A uvicorn server that keeps listening while it drains, so that a client which polls still gets its result."""

    def __init__(self, queue: AdmissionQueue, access: Access) -> None:
        config = uvicorn.Config(
            make_app(queue, access),
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=LINGER_SECONDS,
        )
        super().__init__(config)
        self._queue = queue
        self._draining: asyncio.Task[None] | None = None

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to `_run`. On a signal, uvicorn would stop listening at once."""
        yield

    def stop(self) -> None:
        """Begin to drain. A second call gives up on what is not graded yet."""
        if self._draining:
            self._queue.abandon()
        self._draining = self._draining or asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        await self._queue.drain(DRAIN_SECONDS, LINGER_SECONDS)
        self.should_exit = True


def serve(config: ServeConfig, host: str, port: int, no_token: bool) -> None:
    """Run the service until a signal stops it."""
    check_address(config.pool)
    listener, access = listen(host, port, no_token)
    _allow_connections(2 * config.pool.max_queue)
    with listener, open_pool(config.pool, grader := served_grader(config), config.seed) as pool:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # in place of Ray's handler
        queue = AdmissionQueue(pool, _await_worker(pool, grader), config.pool.max_queue)
        asyncio.run(_run(Server(queue, access), listener, queue.grader))


def listen(host: str, port: int, no_token: bool) -> tuple[socket.socket, Access]:
    """Open the socket. Any address but loopback needs a token, unless `no_token` waives that."""
    token = read_token()
    os.environ.pop(TOKEN_VARIABLE, None)  # no worker needs it
    if token and no_token:
        raise UserError(f"--no-token is given, but {TOKEN_VARIABLE} is set. Choose one.")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (loopback or token or no_token):
            raise UserError(
                f"Whoever can reach {host} could run code as you. Put a secret in {TOKEN_VARIABLE}, "
                "or give --no-token if you trust the whole network."
            )
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on port {port} of '{host}': {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for an ACK
    return listener, Access(host, token, loopback)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _run(server: Server, listener: socket.socket, grader: GraderConfig) -> None:
    def stop() -> None:
        print("Finishing what has been submitted. A second signal stops at once.", file=sys.stderr, flush=True)
        server.stop()

    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, stop)
    url = url_of(listener)
    print(f"Serving at {url}, on the '{grader.device}' device. The routes are described at {url}/docs", flush=True)
    await server.serve([listener])


def served_grader(config: ServeConfig) -> GraderConfig:
    """Return the settings to grade with. On `sim` the baseline defaults to `both`, since an estimate is free."""
    from kernelgym.devices.select import local_gpus  # brings torch, which a refused address must not wait for

    grader = config.grader
    falls_back = grader.device == "auto" and grader.may_use_gpu and not (config.pool.address or local_gpus())
    if (grader.device == "sim" or falls_back) and "baseline" not in grader.model_fields_set:
        return grader.model_copy(update={"baseline": "both"})
    return grader


def _await_worker(pool: BasePool, grader: GraderConfig) -> GraderConfig:
    """Wait until a worker answers, and return the settings with the device that `auto` became."""
    verdict = pool.submit(Task.from_file(DATA / "examples" / "task.py"), "").result()
    if not verdict.status.scored:
        raise InfraError(verdict.feedback)
    pool.metrics()  # that was no client's submission
    return grader.model_copy(update={"device": verdict.device})


def _allow_connections(count: int) -> None:
    """Raise the limit on open files. Each submission holds a connection, and the usual 1,024 would soon be used up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(count + SPARE_FILES, hard)), hard))
