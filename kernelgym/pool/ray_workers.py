"""Workers and compilers as Ray actors. A worker owns one GPU, or a CPU core for `sim`."""

import threading
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices.select import resolve_device
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.referee import Referee
from kernelgym.pool.local_workers import chosen_gpus, compiler_count, local_cores, worker_count
from kernelgym.pool.pool import Pool
from kernelgym.pool.ray_start import join_ray, settle_in, start_local_ray
from kernelgym.pool.station import Station, WorkerLostError

START_SECONDS = 300
WATCH_SECONDS = 2
DEADLINES = {"ping": START_SECONDS, "prepare": 900, "probe": 900}  # for the calls that have no solution's limits


class RayStation(Station):
    def __init__(self, kind: type, arguments: tuple[Any, ...], options: dict[str, int], deadline: float) -> None:
        actor_class: Any = ray.remote(kind)
        self._class = actor_class.options(**options, enable_task_events=False)  # Ray's head would keep 4 KB a call
        self._arguments = arguments
        self._options, self._deadline = options, deadline
        self._lock = threading.Lock()
        self._closed = False
        self._node: str | None = None
        self.actor: Any = None

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerLostError("the pool is closed")
            self._kill()
            self.actor = self._class.remote(*self._arguments)
        try:
            self._node = ray.get(settle_in(self.actor), timeout=START_SECONDS)
        except GetTimeoutError:
            raise WorkerLostError(f"Ray has no room for an actor with {self._options}") from None

    def call(self, method: str, *args: Any) -> Any:
        try:
            deadline = min(DEADLINES.get(method, self._deadline), self._deadline)
            return ray.get(getattr(self.actor, method).remote(*args), timeout=deadline)
        except RayTaskError:
            raise
        except GetTimeoutError:
            raise WorkerLostError("a worker hung", killed=self._node_is_alive()) from None
        except RayError as error:
            # No solution is to blame for a broken network, or for a node that is taken away or given too much to do.
            killed = isinstance(error, ActorDiedError) and not error.preempted and self._node_is_alive()
            raise WorkerLostError(f"a worker died: {error}", killed) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()

    def _kill(self) -> None:
        if self.actor and ray.is_initialized():
            ray.kill(self.actor)

    def _node_is_alive(self) -> bool:
        with suppress(RayError):
            return not self._closed and any(node["Alive"] and node["NodeID"] == self._node for node in ray.nodes())
        return False


class Fleet:
    """It adds actors as the cluster grows. One whose node has left waits for room elsewhere."""

    def __init__(self, config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> None:
        self._config, self._grader, self._seed, self._most = config, grader, seed, most
        self._workers = self._compilers = 0
        self.pool = Pool([], grader.cache, config=config, seed=seed)
        self._grow()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.pool.closed.wait(WATCH_SECONDS) and ray.is_initialized():
            with suppress(RayError):  # the head is out of reach, and the workers will say so
                self._grow()

    def _grow(self) -> None:
        config, grader, (gpus, cores) = self._config, self._grader, _resources()
        usable, on_gpu = cores or local_cores(), grader.device == "cuda"
        workers = config.workers or worker_count(config, grader, gpus, min(usable, self._most))
        compilers = compiler_count(config, grader, workers, min(usable, (2 + self._most) * workers))
        # Our own Ray counts no CPUs, so that several pools can share it. No compiler may keep a worker from its GPU.
        options = {"num_cpus": int(cores >= workers + compilers), "num_gpus": 0}
        worker_options = {"num_cpus": 0, "num_gpus": 1} if on_gpu else options
        # At most four runners for each size, a regrade and a retry of it all, each within the limits.
        deadline = START_SECONDS + 8 * (2 + grader.other_shapes) * (grader.timeout + grader.build_timeout)
        for _ in range(self._compilers, compilers):
            self.pool.add(RayStation(Compiler, (grader,), options, deadline), compiles=True)
        for _ in range(self._workers, workers):
            self.pool.add(RayStation(Referee, (grader, self._seed), worker_options, deadline))
        self._workers, self._compilers = max(self._workers, workers), max(self._compilers, compilers)


def _resources() -> tuple[int, int]:
    resources = ray.cluster_resources()
    return int(resources.get("GPU", 0)), int(resources.get("CPU", 0))


def start_pool(config: PoolConfig, grader: GraderConfig, seed: int, most: int) -> Pool:
    """On the Ray that this process is connected to; else on the cluster at `pool.address`; else on a new local one."""
    if not ray.is_initialized():
        if config.address:
            join_ray(config.address)
        else:
            gpus = chosen_gpus(config)
            worker_count(config, resolve_device(grader, len(gpus)), len(gpus), 1)  # refuse a bad plan before the wait
            start_local_ray(gpus)
    gpu_count, _ = _resources()
    grader = resolve_device(grader, gpu_count)
    worker_count(config, grader, gpu_count, 1)
    return Fleet(config, grader, seed, most).pool
