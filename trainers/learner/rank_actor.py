"""The Ray actor that holds one rank. It imports torch only once it has set its process up."""

import os
import signal
import socket
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from kernelgym.errors import InfraError, UserError
from trainers.cluster.site import Site
from trainers.learner.ranks import Listener, RanksLostError
from trainers.run.signals import StopRequest

PROGRESS_BYTES = 2**24  # reading, writing or allocating this much counts as progress
COLLECTIVE_TIMEOUT = timedelta(days=1)  # the driver finds a hang, and can tell it from a long save


@dataclass(frozen=True)
class Failure:
    """A call's error. Unless it is `expected`, and so raised on every rank, the ranks may be out of step."""

    error: Exception
    expected: bool


@dataclass(frozen=True)
class Pulse:
    """A working rank's sign of life."""

    progress: tuple[int, ...]  # it stays the same only if the rank is stuck
    reports: list[tuple[Any, ...]]  # for the caller's `Listener`


class RankActor:
    """One rank's process. `pulse` runs on a thread of its own, beside any call."""

    def __init__(self, site: Site, rank: int, count: int, per_machine: int, log: Path) -> None:
        site.enter()
        self._site, self._rank, self._count, self._per_machine, self._log = site, rank, count, per_machine, log
        self._stop, self._reports, self._passes = StopRequest(), deque[tuple[Any, ...]](), 0
        self._worker: Any = None
        for number in signal.SIGTERM, signal.SIGUSR1:  # a scheduler signals a whole job, and a save needs the ranks
            signal.signal(number, signal.SIG_IGN)
        with log.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // per_machine, 1)))

    def call(self, method: str, arguments: tuple[Any, ...], listens: bool) -> Any:
        """Call a method of the rank's object, or else one of `_OWN`. Returns its result, or a `Failure`."""
        listener = Listener(lambda *values: self._reports.append(values), self._stop)
        try:
            return getattr(self if method in _OWN else self._worker, method)(*arguments, *[listener] * listens)
        except (UserError, InfraError) as error:
            return Failure(error, expected=True)
        except BaseException as error:  # noqa: BLE001 - the process's boundary. A failed save raises no Exception
            traceback.print_exc()
            return Failure(self._explained(error), expected=False)

    def pulse(self, stop: int | None) -> Pulse:
        self._stop.signal = stop
        process, reports = psutil.Process(), [self._reports.popleft() for _ in range(len(self._reports))]
        amounts = [process.memory_info().rss]
        with suppress(AttributeError, psutil.Error):  # some kernels keep no such count
            amounts.append((moved := process.io_counters()).read_chars + moved.write_chars)
        return Pulse((self._passes, *(amount // PROGRESS_BYTES for amount in amounts)), reports)

    def free_port(self) -> int:
        with socket.create_server((self._site.address, 0)) as probe:
            return int(probe.getsockname()[1])

    def import_libraries(self) -> None:
        import torch

        from trainers.hf import silence_logs

        silence_logs()
        torch.nn.modules.module.register_module_forward_pre_hook(self._count_pass)

    def join_group(self, rendezvous: str, first_address: str) -> None:
        import torch.distributed

        local_rank = self._rank % self._per_machine
        places = {"RANK": self._rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": self._count}
        places |= {"LOCAL_WORLD_SIZE": self._per_machine}
        # accelerate and DeepSpeed read these, though the group exists by then.
        os.environ.update({name: str(value) for name, value in places.items()}, MASTER_ADDR=first_address)
        if on_gpu := bool(self._site.gpus):
            torch.cuda.set_device(local_rank)
        backend = "cuda:nccl,cpu:gloo" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, rendezvous, COLLECTIVE_TIMEOUT, self._count, self._rank)

    def make_worker(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._worker = None
        self._worker = factory(*arguments)

    def _count_pass(self, *_: object) -> None:
        self._passes += 1

    def _explained(self, error: BaseException) -> InfraError:
        """A fault of the network or of a GPU may pass. Any other, such as a full GPU, would only come again."""
        import torch.distributed

        may_pass = isinstance(error, torch.distributed.DistError | torch.AcceleratorError)
        words = f"{type(error).__name__}: {str(error)[:500]}"
        message = f"Trainer rank {self._rank} at {self._site.address} failed. {words}\nIts traceback is in {self._log}."
        return RanksLostError(message) if may_pass else InfraError(message)


_OWN = ("import_libraries", "free_port", "join_group", "make_worker")
