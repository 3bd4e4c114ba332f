"""Workers in this process. Solutions still run in processes of their own."""

import os

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices.select import local_gpus, resolve_device
from kernelgym.errors import UserError
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.referee import Referee
from kernelgym.pool.pool import Pool
from kernelgym.pool.station import Station

COMPILERS_PER_GPU = 4


def chosen_gpus(config: PoolConfig) -> list[int]:
    visible = range(local_gpus())
    if missing := [index for index in config.gpus or () if index not in visible]:
        raise UserError(f"pool.gpus names GPU {missing[0]}, but {len(visible)} GPUs are visible.")
    return list(dict.fromkeys(config.gpus or visible))


def local_cores() -> int:
    return len(os.sched_getaffinity(0))


def worker_count(config: PoolConfig, grader: GraderConfig, gpus: int, cores: int) -> int:
    if grader.device != "cuda":
        return config.workers or cores
    if config.workers and config.workers > gpus:
        raise UserError(
            f"pool.workers is {config.workers}, but each worker needs a GPU of its own and there are {gpus}."
        )
    return config.workers or gpus


def compiler_count(config: PoolConfig, grader: GraderConfig, workers: int, cores: int) -> int:
    """On `sim` a worker is a CPU core already. A GPU's worker keeps two cores, for its referee and its runner."""
    if config.compilers is not None:
        return config.compilers
    return max(min(COMPILERS_PER_GPU * workers, cores - 2 * workers), 1) if grader.device == "cuda" else 0


def start_pool(config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> Pool:
    gpus = chosen_gpus(config)
    grader = resolve_device(grader, len(gpus))
    count = worker_count(config, grader, len(gpus), min(local_cores(), most))
    indices = gpus[:count] if grader.device == "cuda" else [0] * count
    workers = [Station(Referee(grader, seed, index)) for index in indices]
    compilers = compiler_count(config, grader, count, min(local_cores(), 2 * count + most))
    stations = [Station(Compiler(grader)) for _ in range(compilers)]
    return Pool(workers, grader.cache, compilers=stations, config=config, seed=seed)
