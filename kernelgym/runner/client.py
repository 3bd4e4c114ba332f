"""The referee's handle on a runner."""

import pickle
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kernelgym.backends.base import Mode
from kernelgym.devices.arena import Arena
from kernelgym.devices.base import Device
from kernelgym.errors import InfraError, KilledError, RunnerFaultError, RunnerFullError, SolutionError
from kernelgym.runner.commands import Command, NextWorkload, PackedCommand, pack
from kernelgym.runner.scratch import SourceBundle
from kernelgym.runner.supervised import Supervised
from kernelgym.runner.wire import HEADER, MAX_REPLY_BYTES, Reply, Setup, frame, parse_reply
from rewards.verdict import Status

START_SECONDS = 300


@dataclass
class Budget:
    """The seconds that one submission may keep the referee waiting, over all its runners."""

    run: float
    build: float
    spent_running: float = 0.0
    spent_building: float = 0.0

    def left(self, building: bool) -> float:
        left = self.build - self.spent_building if building else self.run - self.spent_running
        if left <= 0:
            doing, limit = ("Compiling", self.build) if building else ("Running", self.run)
            raise SolutionError(Status.TIMEOUT, f"{doing} took longer than the limit of {limit:g} seconds.")
        return left

    def spend(self, building: bool, seconds: float) -> None:
        if building:
            self.spent_building += seconds
        else:
            self.spent_running += seconds


class Runner(Supervised):
    """The referee's connection to one runner. It sends commands and enforces the time limits."""

    def __init__(
        self, channel: socket.socket, supervisor: socket.socket, device: Device, folder: Path | None = None
    ) -> None:
        super().__init__(channel, supervisor, folder)
        self.arena: Arena | None = None
        self.wall_ms = 0.0  # how long the last command took by the referee's clock
        self.device, self.ready = device, False

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._handshake()
            self.ready = True

    def start(self, setup: Setup, arena: Arena | None, budget: Budget, output_fd: int | None = None) -> None:
        """Send the settings, with an arena for a solution or a descriptor for a script's output."""
        self.arena, self._budget = arena, budget
        self.channel.settimeout(START_SECONDS)
        socket.send_fds(self.channel, [b"!"], [arena.fd] if arena else [] if output_fd is None else [output_fd])
        self.channel.sendall(frame(pickle.dumps(setup)))
        self._handshake()

    def next_workload(self, mode: Mode, budget: Budget) -> None:
        self._budget = budget
        self.call(NextWorkload(mode))

    def call(self, command: Command) -> Reply:
        packed, tensors = pack(command)
        if self.arena:
            self.arena.write(tensors)
            self.device.synchronize()
            self.device.release_memory()
        return self.send(packed)

    def send(self, command: PackedCommand | bytes) -> Reply:
        """Send a command, which may already be pickled, and wait for the reply."""
        started = time.perf_counter()
        self.channel.settimeout(self._budget.left(building=False))
        with suppress(OSError):  # reading the reply finds out why
            self.channel.sendall(frame(command if isinstance(command, bytes) else pickle.dumps(command)))
        self._budget.spend(False, time.perf_counter() - started)
        reply = self._reply(self._budget)
        self.wall_ms = (time.perf_counter() - started) * 1000
        return reply

    def _handshake(self) -> None:
        try:
            self._reply(Budget(START_SECONDS, START_SECONDS))
        except (SolutionError, KilledError) as error:
            raise InfraError(f"a runner did not start: {error}") from None

    def _reply(self, budget: Budget) -> Reply:
        building = False
        while True:
            (size,) = HEADER.unpack(self._read(HEADER.size, budget, building))
            if size > MAX_REPLY_BYTES:
                raise SolutionError(Status.RUNTIME_ERROR, "The process sent the grader a message that is too large.")
            payload = self._read(size, budget, building)
            started = time.perf_counter()
            reply = parse_reply(payload)
            budget.spend(building, time.perf_counter() - started)
            if failure := reply.failure:
                kind = RunnerFaultError if failure.from_cuda else SolutionError
                kind = RunnerFullError if failure.out_of_memory else kind
                raise kind(Status(failure.status), failure.message, failure.line)
            if reply.kind == "done":
                return reply
            building = reply.kind == "building"

    def _read(self, size: int, budget: Budget, building: bool) -> bytes:
        data = bytearray()
        while len(data) < size:
            started = time.perf_counter()
            self.channel.settimeout(budget.left(building))
            try:
                chunk = self.channel.recv(min(size - len(data), 2**20))
            except TimeoutError:
                continue
            except ConnectionError:
                chunk = b""
            finally:
                budget.spend(building, time.perf_counter() - started)
            if not chunk:
                raise self._death(building)
            data += chunk
        return bytes(data)

    def _death(self, building: bool) -> Exception:
        how, exit_code = self.stop()
        if not how:
            return InfraError("a runner's supervisor ended without a word")
        if building:
            error = SolutionError(Status.COMPILE_ERROR, f"The build {how}.")
        else:
            kind = SolutionError if exit_code is None else RunnerFaultError
            error = kind(Status.RUNTIME_ERROR, f"The process {how} before it gave a result.")
        return KilledError(error) if exit_code == -signal.SIGKILL else error


class RunnerSource(ABC):
    """Where a referee or a compiler gets its runners."""

    @contextmanager
    def runner(
        self, setup: Setup, bundle: SourceBundle, arena: Arena | None, budget: Budget, output_fd: int | None = None
    ) -> Iterator[Runner]:
        """Start a runner in a new folder. When the block ends, the runner and all its processes are gone."""
        with self.lend(setup, bundle) as runner:
            runner.start(setup, arena, budget, output_fd)
            yield runner

    @abstractmethod
    def lend(self, setup: Setup, bundle: SourceBundle) -> AbstractContextManager[Runner]:
        """Lend a runner whose folder holds `bundle`. Unless the block raises, `bundle` then gets what was built."""

    @abstractmethod
    def wait_for_spares(self) -> None:
        """Wait until the spare runners have finished starting. They then sleep, and a timing may begin."""
