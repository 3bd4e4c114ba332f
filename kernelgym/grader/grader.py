"""`Grader`, the public way to grade without a pool."""

import threading
from typing import Any, Self

from kernelgym.config import GradingConfig, validate
from kernelgym.errors import UserError
from kernelgym.grader.cache import VerdictCache
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.grader.messages import GradeRequest
from kernelgym.grader.parse import read_source
from kernelgym.tasks import Task
from rewards.verdict import Verdict


class Grader:
    """Grades solutions on one device, one at a time. Its public methods are `grade` and `close`.

    `settings` are the config's `grader.*` keys, such as `device="sim"`. `index` picks among the visible GPUs.
    """

    def __init__(self, *, seed: int = 0, index: int = 0, **settings: Any) -> None:
        self._attach(DeviceWorker(validate(GradingConfig, {"seed": seed, "grader": settings}).grader, seed, index))

    @classmethod
    def over(cls, worker: DeviceWorker) -> Self:
        """Make a grader from an existing worker, which may share its fork server with others."""
        grader = cls.__new__(cls)
        grader._attach(worker)
        return grader

    def _attach(self, worker: DeviceWorker) -> None:
        self.worker = worker
        self._verdicts = VerdictCache(worker.config.cache)
        self._lock = threading.Lock()

    def grade(self, task: Task, solution: str) -> Verdict:
        """Grade source that defines `ModelNew`, or a whole reply with such source in it."""
        source = read_source(task, solution, self.worker.config.backend)
        request = GradeRequest(task, source.code, source.refusal)
        with self._lock:
            if self.worker.closed:
                raise UserError("This grader is closed.")
            verdict = self._verdicts.get(request.key) or self.worker.judge(request).result
            assert isinstance(verdict, Verdict)
            self._verdicts.put(request.key, verdict)
        return source.localise(verdict)

    def close(self) -> None:
        self.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
