"""The ranks: one object in a process for each GPU, whose methods are called on all of them at once."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from kernelgym.errors import InfraError
from trainers.config import Config
from trainers.run.signals import StopRequest

if TYPE_CHECKING:  # it brings torch, which a rank's actor must configure first
    from trainers.cluster.machines import Machines


class RanksLostError(InfraError):
    """A rank or its node died or hung. New ranks may succeed, from the last checkpoint."""


@dataclass(frozen=True)
class Listener:
    """A long call's link to its caller: where to report progress, and whether to stop early."""

    report: Callable[..., None]
    stop: StopRequest


class Ranks(Protocol):
    """A group of ranks. Between calls they are idle, and never in a collective."""

    count: int

    def start(self, factory: Callable[..., Any], *arguments: Any) -> None:
        """Make each rank's object, in place of any earlier one."""

    def call(self, method: str, shares: Sequence[tuple[Any, ...]], listener: Listener | None = None) -> list[Any]:
        """Call `method` on each rank with its share of arguments. A `listener` is passed on as one more argument."""

    def close(self) -> None: ...


class OwnProcess:
    """A single rank that runs in this process."""

    count = 1

    def start(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self.worker = factory(*arguments)

    def call(self, method: str, shares: Sequence[tuple[Any, ...]], listener: Listener | None = None) -> list[Any]:
        return [getattr(self.worker, method)(*shares[0], *filter(None, [listener]))]

    def close(self) -> None:
        from trainers.hf import release_gpu_memory

        vars(self).pop("worker", None)
        gc.collect()  # a trainer is full of cycles, and the next stage needs its memory
        release_gpu_memory()


def open_ranks(config: Config, machines: "Machines") -> Ranks:
    if not machines.gpus.ranks_are_actors:
        return OwnProcess()

    from trainers.learner.ray_ranks import RayRanks

    return RayRanks.at(config, machines)
