"""How many workers and compilers a pool has, and a pool whose workers are threads of this process."""

import os

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices.select import local_gpus, resolve_device
from kernelgym.errors import UserError
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.pool.pool import Pool

COMPILERS_PER_GPU = 4


def chosen_gpus(config: PoolConfig) -> list[int]:
    """Return the indices of the GPUs that grade: those of `pool.gpus`, or else all that are visible."""
    visible = range(local_gpus())
    if missing := [index for index in config.gpus or () if index not in visible]:
        raise UserError(f"pool.gpus names GPU {missing[0]}, but {len(visible)} GPUs are visible.")
    return list(dict.fromkeys(config.gpus or visible))


def local_cores() -> int:
    return len(os.sched_getaffinity(0))


def worker_count(config: PoolConfig, grader: GraderConfig, gpus: int, cores: int) -> int:
    """Return `pool.workers`, or else one for each GPU or core. Refuse more workers than GPUs."""
    if grader.device != "cuda":
        return config.workers or cores
    if config.workers and config.workers > gpus:
        raise UserError(
            f"pool.workers is {config.workers}, but each worker needs a GPU of its own and there are {gpus}."
        )
    return config.workers or gpus


def compiler_count(config: PoolConfig, grader: GraderConfig, workers: int, cores: int) -> int:
    """Return `pool.compilers`, or else as many as leave each GPU's worker two cores, for itself and its runner.

    Without a GPU the default is none, since a worker is then a CPU core already.
    """
    if config.compilers is not None:
        return config.compilers
    return max(min(COMPILERS_PER_GPU * workers, cores - 2 * workers), 1) if grader.device == "cuda" else 0


def start_pool(config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> Pool:
    """Start a pool in this process. Solutions still run in processes of their own."""
    gpus = chosen_gpus(config)
    grader = resolve_device(grader, len(gpus))
    count = worker_count(config, grader, len(gpus), min(local_cores(), most))
    indices = gpus[:count] if grader.device == "cuda" else [0] * count
    workers = [DeviceWorker(grader, seed, index) for index in indices]
    cores = min(local_cores(), 2 * count + most)
    compilers = [Compiler(grader) for _ in range(compiler_count(config, grader, count, cores))]
    return Pool(workers, grader.cache, compilers=compilers, config=config, seed=seed, backend=grader.backend)
