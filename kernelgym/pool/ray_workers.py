"""A pool on Ray. A worker owns one GPU or, without GPUs, one CPU core."""

import logging
import threading
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices.select import resolve_device
from kernelgym.errors import UserError
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.custom_rules import CustomRules
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.grader.isolation.client import call_seconds
from kernelgym.pool.local_workers import chosen_gpus, compiler_count, local_cores, worker_count
from kernelgym.pool.pool import Pool
from kernelgym.pool.ray_actors import RayActor
from kernelgym.pool.ray_nodes import SURVEY_SECONDS, alive_nodes, faults_of, survey, unreserved, wait_for_nodes
from kernelgym.pool.ray_start import join_ray, start_local_ray

log = logging.getLogger(__name__)
WATCH_SECONDS = 2


class Autoscaler:
    """Adds actors to a pool as the cluster grows. It removes none: one whose node has left waits for room elsewhere."""

    def __init__(self, config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> None:
        self._config, self._grader, self._most = config, grader, most
        self._workers = self._compilers = 0
        self._worker_arguments = grader, seed, 0, None, None, CustomRules.load(grader.rules)
        self.pool = Pool([], grader.cache, config=config, seed=seed, backend=grader.backend)
        self._faults: set[str] = set()  # those that have been named
        self._first_faults = self._name_faults(SURVEY_SECONDS)
        self._grow()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.pool.closed.wait(WATCH_SECONDS) and ray.is_initialized():
            with suppress(RayError):  # the head is out of reach, and the workers will say so
                # A node that joins is given no work until it is known to be sound.
                known = not self._config.address or len(survey(0)) == len(alive_nodes())
                if self._name_faults(0) <= self._first_faults and known:
                    self._grow()

    def _name_faults(self, seconds: float) -> set[str]:
        """Warn once of each fault of the cluster's nodes, and return those that it has now."""
        faults = set(faults_of(survey(seconds))) if self._config.address else set()
        for fault in sorted(faults - self._faults):
            log.warning("Warning: %s", fault)
        self._faults |= faults
        return faults

    def _grow(self) -> None:
        config, grader, left = self._config, self._grader, unreserved()
        gpus, cores = left.gpus, left.cores
        usable, on_gpu = cores or local_cores(), grader.device == "cuda"
        workers = config.workers or worker_count(config, grader, gpus, min(usable, self._most))
        compilers = compiler_count(config, grader, workers, min(usable, (2 + self._most) * workers))
        # Our own Ray counts no CPUs, so that several pools can share it. No compiler may keep a worker from its GPU.
        options: dict[str, Any] = {"num_cpus": int(cores >= workers + compilers), "num_gpus": 0}
        if on_gpu and left.full_nodes:  # those nodes train or serve
            options["label_selector"] = {"ray.io/node-id": f"!in({','.join(left.full_nodes)})"}
        worker_options = {"num_cpus": 0, "num_gpus": 1} if on_gpu else options
        deadline = 2 * call_seconds(grader)  # a worker ends a referee's call sooner than this
        for _ in range(self._compilers, compilers):
            actor = RayActor(Compiler, (grader,), options, deadline)
            self.pool.add_compiler(actor, actor.restart)
        for _ in range(self._workers, workers):
            actor = RayActor(DeviceWorker, self._worker_arguments, worker_options, deadline, grader.shapes)
            self.pool.add(actor, actor.restart)
        self._workers, self._compilers = max(self._workers, workers), max(self._compilers, compilers)


def start_pool(config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> Pool:
    """Start a pool on the Ray that this process is connected to, else at `pool.address`, else on a new local Ray."""
    CustomRules.load(grader.rules)  # refuse a bad one before the wait
    if not ray.is_initialized():
        if config.address:
            join_ray(config.address)
        else:
            gpus = chosen_gpus(config)
            worker_count(config, resolve_device(grader, len(gpus)), len(gpus), 1)  # refuse a bad plan before the wait
            start_local_ray(gpus)
    # Where all of a cluster's GPUs train or serve, `auto` must not turn into estimates.
    needs_gpu = grader.device == "cuda" or (grader.may_use_gpu and "GPU" in ray.cluster_resources())
    count = config.workers or 1
    wanted = f"{count} GPU{'s' * (count > 1)} for grading, besides those that train or serve"
    if (
        config.address
        and needs_gpu
        and not wait_for_nodes(lambda: unreserved().gpus >= count, wanted, config.join_seconds)
    ):
        raise UserError(f"The Ray cluster needs {wanted}, and has {unreserved().gpus} after pool.join_seconds.")
    gpu_count = unreserved().gpus
    grader = resolve_device(grader, gpu_count)
    worker_count(config, grader, gpu_count, 1)
    return Autoscaler(config, grader, seed, most).pool
