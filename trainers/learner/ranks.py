"""Running one object in a process for each GPU. Between calls the ranks wait on a socket, never in a collective."""

import gc
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from kernelgym.devices.cuda import visible_id
from kernelgym.errors import InfraError
from kernelgym.imports import python_path
from trainers.config import Config
from trainers.hf import release_gpu_memory
from trainers.launch.child import child_command
from trainers.launch.placement import GpuPlan
from trainers.run.signals import StopRequest

POLL_SECONDS = 0.2
GRACE_SECONDS = 5


@dataclass(frozen=True)
class Listener:
    """A long call's link to its caller: where to report progress, and whether to stop early."""

    report: Callable[..., None]
    stop: StopRequest


class OwnProcess:
    """A single rank that runs in this process."""

    count = 1

    def start(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self.worker = factory(*arguments)

    def call(
        self,
        method: str,
        shares: Sequence[tuple[Any, ...]],
        listener: Listener | None = None,
        seconds: float = math.inf,
    ) -> list[Any]:
        return [getattr(self.worker, method)(*shares[0], *filter(None, [listener]))]

    def close(self) -> None:
        vars(self).pop("worker", None)
        gc.collect()  # a trainer is full of cycles, and the next stage needs its memory
        release_gpu_memory()


class RankProcesses:
    """Ranks in child processes, whose methods are called on all of them at once."""

    def __init__(self, count: int, gpus: Sequence[int], log: Path) -> None:
        self.count, self._log, self._lost = count, log, False
        self._folder = Path(tempfile.mkdtemp(prefix="kernelgym-ranks-"))  # they meet in a file, so open no port for it
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        for rank in range(count):
            ours, theirs = Pipe()
            command = [
                sys.executable,
                "-P",
                "-m",
                "trainers.learner.rank_main",
                str(theirs.fileno()),
                str(self._folder),
            ]
            with theirs, log.open("ab") as output:
                process = subprocess.Popen(
                    # A scheduler signals every process of a job, and the parent needs the ranks alive to save.
                    child_command(command, signal.SIGKILL, ignoring=(signal.SIGTERM, signal.SIGUSR1)),
                    env=_environment(rank, count, gpus),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            self._connections.append(ours)
            self._processes.append(process)

    def start(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self.call("", [(factory, *arguments)] * self.count)

    def call(
        self,
        method: str,
        shares: Sequence[tuple[Any, ...]],
        listener: Listener | None = None,
        seconds: float = math.inf,
    ) -> list[Any]:
        """Call `method` on each rank with its share of arguments. A `listener` is passed on as one more argument."""
        if self._lost:
            raise InfraError("The trainer's ranks are out of step after an earlier failure.")
        self._lost = True
        for connection, share in zip(self._connections, shares, strict=True):
            with suppress(ConnectionError):  # reading the reply finds out why
                connection.send((method, share, listener is not None))
        results: dict[int, Any] = {}
        errors, deadline = list[Exception](), time.monotonic() + seconds
        while len(results) < self.count and time.monotonic() < deadline:
            waiting = {connection: rank for rank, connection in enumerate(self._connections) if rank not in results}
            for rank in [waiting[ready] for ready in wait(list(waiting), POLL_SECONDS)]:  # type: ignore[index]
                kind, value = self._receive(rank)
                if kind == "report" and listener:
                    listener.report(*value)
                else:
                    results[rank] = value
                if kind == "error":  # the others may wait for this one for ever
                    errors, deadline = [*errors, value], min(deadline, time.monotonic() + GRACE_SECONDS)
            if listener and listener.stop.signal:  # only a method that reports is long enough to need telling
                self._processes[0].send_signal(signal.SIGUSR1)
        self._lost = len(results) < self.count
        if errors:
            raise errors[0]
        if self._lost:
            raise InfraError(f"The trainer's ranks did not finish '{method}' within {seconds:g} seconds.")
        return [results[rank] for rank in range(self.count)]

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            return tuple(self._connections[rank].recv())
        except (EOFError, ConnectionError):
            code = self._processes[rank].wait()
            lines = self._log.read_text(errors="replace").splitlines()
            errors = [line for line in lines[-200:] if "Error" in line]
            ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            heading = f"Trainer rank {rank} ended ({ending}). From {self._log}:"
            raise InfraError("\n".join([heading, *(errors or lines)[-5:]])) from None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.wait()
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)


Ranks = OwnProcess | RankProcesses


def open_ranks(config: Config, gpus: GpuPlan, run: Path) -> Ranks:
    """Use this process if one plain rank will do. NCCL sync needs a child, since a hung broadcast must be killed."""
    alone = gpus.processes == 1 and gpus.train in ((), (0,)) and config.train.parallel == "ddp"
    if alone and config.policy.sync != "nccl":
        return OwnProcess()
    return RankProcesses(gpus.processes, gpus.train, run / "trainer.log")


def _environment(rank: int, count: int, gpus: Sequence[int]) -> dict[str, str]:
    threads = max(len(os.sched_getaffinity(0)) // count, 1)
    defaults = {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"}
    ours = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
    }
    ours["CUDA_VISIBLE_DEVICES"] = ",".join(map(visible_id, gpus))
    ours["PYTHONPATH"] = python_path()
    return {name: str(value) for name, value in {**defaults, **os.environ, **ours}.items()}
