"""Ranks as Ray actors, as the driver sees them: it calls them together, and finds those that are lost or hung."""

import asyncio
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ray
from ray.exceptions import RayActorError, RayError

from kernelgym.pool.ray_start import call_aside
from trainers.cluster.machines import Machines
from trainers.cluster.site import LOOPBACK, Site
from trainers.config import Config
from trainers.learner.rank_actor import Failure, Pulse, RankActor
from trainers.learner.ranks import Listener, RanksLostError

log = logging.getLogger(__name__)
POLL_SECONDS, REPORT_SECONDS, PULSE_SECONDS = 1.0, 0.05, 10.0
GRACE_SECONDS = 10  # for the other ranks after one has failed, since they may wait for it for ever


class RayRanks:
    """`count` ranks, spread evenly over `sites`. After a failure that leaves them out of step, every call raises."""

    def __init__(self, sites: Sequence[Site], count: int, run: Path, hang_seconds: float) -> None:
        self.count, self._hang_seconds, each = count, hang_seconds, count // len(sites)
        self._sites = [site for site in sites for _ in range(each)]
        self._logs = [run.absolute() / f"trainer{f'-{at // each}' * (at >= each)}.log" for at in range(count)]
        self._actors = [
            site.spawn(RankActor, site, at, count, each, self._logs[at]) for at, site in enumerate(self._sites)
        ]
        self._folder = Path(tempfile.mkdtemp(prefix="kernelgym-ranks-"))
        self._out_of_step = False

    @classmethod
    def at(cls, config: Config, machines: Machines) -> Self:
        """Start the plan's ranks, and join them in one process group."""
        sites = asyncio.run(machines.trainer_sites(config.folder))
        if machines.gpus.nodes:
            hosts = ", ".join(site.address for site in sites)
            log.warning("The ranks start on the %s of %s.", "GPUs" if machines.gpus.train else "CPUs", hosts)
        ranks = cls(sites, machines.gpus.processes, config.folder, config.train.hang_seconds)
        try:
            ranks.call("import_libraries", [()] * ranks.count)
            if ranks.count > 1 or config.train.parallel != "ddp":  # DDP would keep a lone rank's gradient for nothing
                ranks._join_group()
        except BaseException:
            ranks.close()
            raise
        return ranks

    def _join_group(self) -> None:
        first, rendezvous = self._sites[0].address, f"file://{self._folder}/store"  # on one machine, it opens no port
        if first != LOOPBACK:
            rendezvous = f"tcp://{first}:{self.call('free_port', [()] * self.count)[0]}"
        self.call("join_group", [(rendezvous, first)] * self.count)

    def start(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self.call("make_worker", [(factory, *arguments)] * self.count)

    def call(self, method: str, shares: Sequence[tuple[Any, ...]], listener: Listener | None = None) -> list[Any]:
        if self._out_of_step:
            raise RanksLostError("The trainer's ranks are out of step after an earlier failure.")
        self._out_of_step = True
        pairs = enumerate(zip(self._actors, shares, strict=True))
        waiting = {actor.call.remote(method, share, bool(listener)): rank for rank, (actor, share) in pairs}
        results: dict[int, Any] = {}
        watch, deadline = _Watch(self._actors, self._hang_seconds, listener), math.inf
        while waiting and time.monotonic() < deadline:
            timeout = REPORT_SECONDS if listener else POLL_SECONDS
            for answer in ray.wait(list(waiting), num_returns=len(waiting), timeout=timeout)[0]:
                rank = waiting.pop(answer)
                results[rank] = self._receive(answer, rank)
                if isinstance(results[rank], Failure):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if waiting and (hung := watch.hung()):
                raise RanksLostError(f"{self._names(hung)} showed no progress in '{method}' for train.hang_seconds.")
        if listener:
            watch.deliver(*self._receive(watch.last_pulses(), 0))
        failures = [result for result in results.values() if isinstance(result, Failure)]
        self._out_of_step = bool(waiting) or not all(failure.expected for failure in failures)
        if failures:
            raise failures[0].error
        return [results[rank] for rank in range(self.count)]

    def close(self) -> None:
        """Kill the ranks, and wait a while for them to go, since the next stage needs their GPUs."""
        if ray.is_initialized():
            for actor in self._actors:
                ray.kill(actor)
            ends = [actor.__ray_ready__.remote() for actor in self._actors]
            ray.wait(ends, num_returns=len(ends), timeout=GRACE_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _receive(self, answer: Any, rank: int) -> Any:
        try:
            return ray.get(answer, timeout=self._hang_seconds)
        except RayError as error:
            ended = (
                "was lost: its process or its node has ended"
                if isinstance(error, RayActorError)
                else f"failed: {error}"
            )
            raise RanksLostError(f"{self._names([rank])} {ended}. Its output is in {self._logs[rank]}.") from None

    def _names(self, ranks: Sequence[int]) -> str:
        if len(ranks) == self.count > 1:
            return "The trainer's ranks"
        return "Trainer " + " and ".join(f"rank {rank} at {self._sites[rank].address}" for rank in ranks[:4])


class _Watch:
    """Takes the ranks' pulses during one call, and passes their reports on."""

    def __init__(self, actors: Sequence[Any], hang_seconds: float, listener: Listener | None) -> None:
        self._actors, self._hang_seconds, self._listener = actors, hang_seconds, listener
        self._progressed = time.monotonic()
        self._answered = [self._progressed] * len(actors)
        self._progress: dict[int, object] = {}
        self._asked: dict[int, Any] = {}

    def hung(self) -> list[int]:
        """Return the ranks that are frozen, or all of them if none gets on. One that gets on excuses the others."""
        now, asked = time.monotonic(), {answer: rank for rank, answer in self._asked.items()}
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]:
            rank = asked[answer]
            del self._asked[rank]
            try:
                pulse = ray.get(answer)
            except RayError:  # the call itself fails too, or the rank stays silent
                continue
            self.deliver(pulse)
            if self._progress.get(rank) != pulse.progress:
                self._progressed = now
            self._answered[rank], self._progress[rank] = now, pulse.progress
        for rank, answered in enumerate(self._answered):
            due = (self._listener and not rank) or now - answered > min(PULSE_SECONDS, self._hang_seconds / 4)
            if due and rank not in self._asked:
                self._asked[rank] = self._ask(rank)
        if frozen := [rank for rank, answered in enumerate(self._answered) if now - answered > self._hang_seconds]:
            return frozen
        return list(range(len(self._actors))) if now - self._progressed > self._hang_seconds else []

    def last_pulses(self) -> list[Any]:
        """Ask for the first rank's remaining reports. No other rank makes any."""
        return [*filter(None, [self._asked.get(0)]), self._ask(0)]

    def deliver(self, *pulses: Pulse) -> None:
        for values in (values for pulse in pulses for values in pulse.reports):
            assert self._listener
            self._listener.report(*values)

    def _ask(self, rank: int) -> Any:
        return call_aside(self._actors[rank], RankActor.pulse, self._listener and self._listener.stop.signal)
