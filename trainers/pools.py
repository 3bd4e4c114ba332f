"""The pool for a config. Runs that follow each other share it, and its verdicts, while their settings agree."""

from contextlib import ExitStack

from kernelgym.pool.pool import Pool
from kernelgym.pool.start import open_pool
from trainers.config import Config
from trainers.gpu_plan import GpuPlan
from trainers.stopping import exit_on_sigterm


class Pools:
    """One is open at a time, since each takes the GPUs."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._open: dict[object, Pool] = {}

    def get(self, config: Config, gpus: GpuPlan) -> Pool:
        settings = config.pool.model_copy(update={"gpus": gpus.grade or config.pool.gpus}), config.grader, config.seed
        if settings not in self._open:
            self.close()
            self._open[settings] = self._stack.enter_context(open_pool(*settings))
            exit_on_sigterm()  # in place of Ray's handler
        return self._open[settings]

    def close(self) -> None:
        self._open.clear()
        self._stack.close()
