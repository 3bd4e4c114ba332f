"""Measures how long each stage of grading takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StageTimer:
    """The seconds spent in each stage, and counts of events, for the pool's metrics."""

    def __init__(self) -> None:
        self.counts: defaultdict[str, float] = defaultdict(float)
        self._charged = 0.0

    def charge(self, name: str, seconds: float) -> None:
        """Move time that has been spent in the current stage to another."""
        self.counts[f"{name}_seconds"] += seconds
        self._charged += seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Charge the block's time to a stage. Time in a nested stage is charged only to the nested one."""
        started, charged = time.perf_counter(), self._charged
        try:
            yield
        finally:
            own = time.perf_counter() - started - (self._charged - charged)
            self.counts[f"{name}_seconds"] += own
            self._charged += own
