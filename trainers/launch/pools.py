"""Opening the machines that train and serve, and then the grading pool, which takes what they leave."""

from contextlib import ExitStack

from kernelgym.config import PoolConfig
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool
from trainers.cluster.machines import Machines, open_machines
from trainers.config import Config
from trainers.launch.placement import GpuPlan
from trainers.run.signals import exit_on_sigterm


class Pools:
    """Keeps one pool open, which consecutive runs share, with its cached verdicts, while their settings agree.

    Only one is open at a time, since each takes the GPUs. The machines are kept as long, or it would take theirs too.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._open: dict[object, BasePool] = {}  # at most one, by its settings
        self._machines: dict[GpuPlan, Machines] = {}  # at most one
        self._place: object = None  # the graders' GPUs and the address of the last Ray

    def machines(self, config: Config, gpus: GpuPlan) -> Machines:
        pool = _pool_for(config, gpus)
        on_ray = pool.kind == "ray" and not pool.url
        if on_ray or gpus.needs_ray:
            if self._place not in (None, place := (on_ray and pool.gpus, pool.address)):
                from kernelgym.pool.ray_start import stop_local_ray

                self.close()
                stop_local_ray()
            self._place = place
        if gpus not in self._machines:
            self._close_machines()
            if gpus.nodes:
                self._close_pool()
            self._machines[gpus] = open_machines(config, gpus)
        return self._machines[gpus]

    def get(self, config: Config, gpus: GpuPlan) -> BasePool:
        self.machines(config, gpus).check(config.folder)
        if (settings := (_pool_for(config, gpus), config.grader, config.seed)) not in self._open:
            self._close_pool()
            self._open[settings] = self._stack.enter_context(open_pool(*settings))
            exit_on_sigterm()  # in place of Ray's handler
        return self._open[settings]

    def close(self) -> None:
        self._close_pool()
        self._close_machines()

    def _close_pool(self) -> None:
        self._open.clear()
        self._stack.close()

    def _close_machines(self) -> None:
        while self._machines:
            self._machines.popitem()[1].close()


def _pool_for(config: Config, gpus: GpuPlan) -> PoolConfig:
    if config.cluster:
        return config.cluster_pool
    return config.pool.model_copy(update={"gpus": gpus.grade or config.pool.gpus})
