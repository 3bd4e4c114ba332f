"""Opening the grading pool for a config."""

from contextlib import ExitStack

from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool
from trainers.config import Config
from trainers.launch.placement import GpuPlan
from trainers.run.signals import exit_on_sigterm


class Pools:
    """Keeps one pool open, which consecutive runs share, with its cached verdicts, while their settings agree.

    Only one is open at a time, since each takes the GPUs.
    """

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._open: dict[object, BasePool] = {}  # at most one, by its settings
        self._place: object = None  # the GPUs and the address of the last pool on Ray

    def get(self, config: Config, gpus: GpuPlan) -> BasePool:
        pool = config.pool.model_copy(update={"gpus": gpus.grade or config.pool.gpus})
        if (settings := (pool, config.grader, config.seed)) not in self._open:
            self.close()
            if pool.kind == "ray" and not pool.url:
                from kernelgym.pool.ray_start import stop_local_ray

                if self._place not in (None, (pool.gpus, pool.address)):
                    stop_local_ray()
                self._place = pool.gpus, pool.address
            self._open[settings] = self._stack.enter_context(open_pool(*settings))
            exit_on_sigterm()  # in place of Ray's handler
        return self._open[settings]

    def close(self) -> None:
        self._open.clear()
        self._stack.close()
