"""The grader: a referee that reads replies, compiles for itself and remembers its verdicts."""

from typing import Any, Self

from kernelgym.config import GradingConfig, validate
from kernelgym.errors import UserError
from kernelgym.grader.cache import VerdictCache
from kernelgym.grader.orders import Order
from kernelgym.grader.referee import Referee
from kernelgym.grader.source import read_source
from kernelgym.tasks import Task
from rewards.verdict import Verdict


class Grader(Referee):
    """Grades solutions on one device, one at a time. Its public methods are `grade` and `close`.

    `settings` are the config's `grader.*` keys, such as `device="sim"`. `index` picks among the visible GPUs.
    """

    def __init__(self, *, seed: int = 0, index: int = 0, **settings: Any) -> None:
        super().__init__(validate(GradingConfig, {"seed": seed, "grader": settings}).grader, seed, index)
        self._verdicts = VerdictCache(self._config.cache)

    def grade(self, task: Task, solution: str) -> Verdict:
        """Grade source that defines `ModelNew`, or a whole reply with such source in it."""
        source = read_source(task, solution)
        order = Order(task, source.code, source.refusal)
        with self._lock:
            if self._closed:
                raise UserError("This grader is closed.")
            verdict = self._verdicts.get(order.key) or self.work(order).result
            assert isinstance(verdict, Verdict)
            self._verdicts.put(order.key, verdict)
        return source.localise(verdict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
