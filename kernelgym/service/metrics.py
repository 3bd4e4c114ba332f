"""The pool's metrics, in Prometheus's terms."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kernelgym.pool.base import BasePool
from kernelgym.pool.handles import State
from kernelgym.pool.pool import COUNTS
from rewards.verdict import Status

TIERS = ("workers", "compilers")
_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 180, 600, 1800)


class Metrics(Collector):
    """The service's Prometheus collector. Nothing else may read the pool's metrics, since that resets their counts."""

    def __init__(self, pool: BasePool) -> None:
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
        """Return the pool's metrics, with counts since the service started."""
        figures = self._pool.metrics()
        self._totals = {name: total + figures[name] for name, total in self._totals.items()}
        return figures | self._totals

    def collect(self) -> Iterator[Metric]:
        figures = self.read()
        for name in COUNTS:
            yield CounterMetricFamily(f"kernelgym_pool_{name}", f"The pool's {name}.", figures[name])
        queue = GaugeMetricFamily("kernelgym_queue", "Jobs that wait.", labels=["tier"])
        states = GaugeMetricFamily("kernelgym_workers", "How many are in each state.", labels=["tier", "state"])
        for tier in TIERS:
            queue.add_metric([tier], figures[f"{tier}_queue"])
            for state in State:
                states.add_metric([tier, state], figures[f"{tier}_{state}"])
        yield from (queue, states)
