"""Opens the kind of pool that a config asks for."""

import socket
from urllib.parse import urlsplit

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.errors import UserError
from kernelgym.pool.base import BasePool

CONNECT_SECONDS = 10


def check_address(config: PoolConfig) -> None:
    """Refuse a `pool.address` where nothing listens. Ray itself would keep trying it for many minutes."""
    if not config.address or config.address == "auto":
        return
    try:
        parts = urlsplit(config.address if "//" in config.address else f"//{config.address}")
        if not (parts.hostname and parts.port):
            raise ValueError("expected HOST:PORT or 'auto'")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise UserError(f"No Ray cluster answers at pool.address={config.address}: {error}") from None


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
