"""The server's process: it keeps standard output for the protocol, and ends its workers when it ends."""

import asyncio
import logging
import os
import signal
import sys
from functools import partial
from typing import NoReturn, TextIO

import anyio
from mcp.server.stdio import stdio_server

from kernelgym.config import LocalPoolConfig
from kernelgym.mcp.catalogue import Catalogue
from kernelgym.mcp.lazy_pool import LazyPool
from kernelgym.mcp.server import make_server
from kernelgym.mcp.session import Session
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool

log = logging.getLogger(__name__)
MOST_WORKERS = 2  # without a GPU, unless `pool.workers` says otherwise. One agent seldom has more calls at work


def serve(catalogue: Catalogue, config: LocalPoolConfig) -> None:
    """Serve until standard input closes or a signal arrives. Then end this process."""
    pool = LazyPool(partial(open_pool, config.pool, config.grader, config.seed, MOST_WORKERS))
    asyncio.run(_serve(Session(catalogue, config), pool, _take_stdout()))


async def _serve(session: Session, pool: BasePool, wire: TextIO) -> None:
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, _exit, pool)
    server = make_server(session, pool)
    try:
        async with stdio_server(stdout=anyio.wrap_file(wire)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* BrokenPipeError:
        log.warning("The client has gone.")
    _exit(pool)


def _take_stdout() -> TextIO:
    """Return a private handle on standard output, and send all that anything else prints to standard error.

    The SDK does this too, but undoes it when the connection closes, while workers may still print.
    """
    wire = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n", closefd=False)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return wire


def _exit(pool: BasePool) -> NoReturn:
    """End the workers and this process. A normal exit would wait for the thread that reads standard input."""
    try:
        pool.close()
        if ray_start := sys.modules.get("kernelgym.pool.ray_start"):
            ray_start.stop_local_ray()
    finally:
        os._exit(0)
