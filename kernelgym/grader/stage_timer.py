"""Where the time went, and how often things happened."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StageTimer:
    def __init__(self) -> None:
        self.counts: defaultdict[str, float] = defaultdict(float)
        self._charged = 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time in a stage within this one is charged to that alone."""
        started, charged = time.perf_counter(), self._charged
        try:
            yield
        finally:
            own = time.perf_counter() - started - (self._charged - charged)
            self.counts[f"{name}_seconds"] += own
            self._charged += own
