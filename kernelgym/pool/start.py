"""Opens the kind of pool that a config asks for."""

import logging
import socket
import time
from itertools import count
from urllib.parse import urlsplit

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.errors import UserError
from kernelgym.pool.base import BasePool

log = logging.getLogger(__name__)
CONNECT_SECONDS = 10


def check_address(config: PoolConfig, seconds: float = 0) -> None:
    """Refuse a `pool.address` where nothing listens within `seconds`. Ray itself would keep trying, and not say why."""
    if config.address and config.address != "auto":
        wait_for_head(config.address, f"pool.address={config.address}", seconds)


def wait_for_head(address: str, name: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for tries in count():
        try:
            parts = urlsplit(address if "//" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("expected HOST:PORT, such as 10.0.0.1:6379")
            socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
            return
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError) or time.monotonic() >= deadline:
                raise UserError(f"No Ray cluster answers at {name}: {error}") from None
            if not tries:
                log.warning("Waiting up to %g seconds for a head at %s: %s", seconds, name, error)
        time.sleep(1)


def check_backend(config: PoolConfig, grader: GraderConfig) -> None:
    """Refuse a kernel language that this machine lacks, unless other machines will grade."""
    if not (config.url or config.address):
        grader.backend_spec.check_installed()


def open_pool(config: PoolConfig, grader: GraderConfig, seed: int, most: int = 16) -> BasePool:
    """Open a pool. Unless the config says how many, it has a worker for each GPU, or for each core up to `most`."""
    if config.url:
        from kernelgym.pool.remote import RemotePool, check_service

        check_service(config.url, grader)
        return RemotePool(config.url, grader, config.max_queue)
    check_address(config)
    check_backend(config, grader)
    # Each kind is imported on demand, so that a local pool needs no Ray.
    if config.kind == "ray":
        from kernelgym.pool.ray_workers import start_pool
    else:
        from kernelgym.pool.local_workers import start_pool
    return start_pool(config, grader, seed, most)
