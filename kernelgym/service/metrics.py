"""The pool's metrics, in Prometheus's terms."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kernelgym.pool.pool import COUNTS, Pool
from kernelgym.pool.scheduler import State
from rewards.verdict import Status

TIERS = ("workers", "compilers")
_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 180, 600, 1800)


class Metrics(Collector):
    """The one reader of the pool's metrics, since reading them resets the counts."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._totals = pool, dict.fromkeys(COUNTS, 0.0)
        self.registry = registry = CollectorRegistry()
        self.verdicts = Counter("kernelgym_verdicts", "Verdicts, by status.", ["status"], registry=registry)
        self.overflows = Counter("kernelgym_overflows", "Submissions that found the queue full.", registry=registry)
        self.seconds = Histogram(
            "kernelgym_verdict_seconds", "From submission to verdict.", buckets=_SECONDS, registry=registry
        )
        for status in Status:
            self.verdicts.labels(status)
        registry.register(self)

    def read(self) -> dict[str, float]:
        """As the pool gives them, but with counts since the start."""
        figures = self._pool.metrics()
        self._totals = {name: total + figures[name] for name, total in self._totals.items()}
        return figures | self._totals

    def collect(self) -> Iterator[Metric]:
        figures = self.read()
        for name in COUNTS:
            yield CounterMetricFamily(f"kernelgym_pool_{name}", f"The pool's {name}.", figures[name])
        queue = GaugeMetricFamily("kernelgym_queue", "Jobs that wait.", labels=["tier"])
        seats = GaugeMetricFamily("kernelgym_workers", "How many are in each state.", labels=["tier", "state"])
        for tier in TIERS:
            queue.add_metric([tier], figures[f"{tier}_queue"])
            for state in State:
                seats.add_metric([tier, state], figures[f"{tier}_{state}"])
        yield from (queue, seats)
