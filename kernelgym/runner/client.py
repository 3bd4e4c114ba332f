"""The referee's handle on a runner."""

import json
import pickle
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kernelgym.devices.arena import Arena
from kernelgym.devices.base import Device
from kernelgym.errors import InfraError, KilledError, RunnerFaultError, RunnerFullError, SolutionError
from kernelgym.runner.commands import Command, PackedCommand, pack
from kernelgym.runner.scratch import remove
from kernelgym.runner.wire import CAP, HEADER, MAX_REPLY_BYTES, ExitStatus, Reply, Setup, frame, parse_reply
from rewards.verdict import Status

START_SECONDS = 300
STOP_SECONDS = 60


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


class Runner:
    """The referee's connection to one runner and its supervisor. It sends commands and enforces the time limits."""

    def __init__(self, channel: socket.socket, supervisor: socket.socket, device: Device, folder: Path) -> None:
        self.folder = folder
        self.arena: Arena | None = None
        self.wall_ms = 0.0  # how long the last command took by the referee's clock
        self._channel, self._supervisor, self.device = channel, supervisor, device
        self.ready = False
        self._exit_status: ExitStatus | None = None

    def wait_until_ready(self) -> None:
        if not self.ready:
            self._handshake()
            self.ready = True

    def start(self, setup: Setup, arena: Arena | None, budget: Budget) -> None:
        self.arena, self._budget = arena, budget
        self.wait_until_ready()
        self._supervisor.sendall(CAP.pack(setup.memory_bytes, arena.size if arena else 0))
        socket.send_fds(self._channel, [b"!"], [arena.fd] if arena else [])
        self._channel.sendall(frame(pickle.dumps(setup)))
        self._handshake()

    def call(self, command: Command) -> Reply:
        packed, tensors = pack(command)
        if self.arena:
            self.arena.write(tensors)
            self.device.synchronize()
            self.device.release_memory()
        return self.send(packed)

    def send(self, command: PackedCommand) -> Reply:
        started = time.perf_counter()
        self._channel.settimeout(self._budget.left(building=False))
        with suppress(OSError):  # reading the reply finds out why
            self._channel.sendall(frame(pickle.dumps(command)))
        self._budget.spend(False, time.perf_counter() - started)
        reply = self._reply(self._budget)
        self.wall_ms = (time.perf_counter() - started) * 1000
        return reply

    def interrupt(self) -> None:
        """Ask the supervisor to end the runner, without waiting. Any thread may call this."""
        with suppress(OSError):  # the supervisor may be gone already, with its exit report still unread
            self._supervisor.shutdown(socket.SHUT_WR)

    def stop(self) -> ExitStatus:
        """End the runner, and say how it ended."""
        if self._exit_status is None:
            self._supervisor.settimeout(STOP_SECONDS)
            self.interrupt()
            try:
                self._exit_status = ExitStatus(*json.loads(self._supervisor.recv(4096)))
            except (OSError, ValueError):
                self._exit_status = ExitStatus("", None)
        return self._exit_status

    def close(self) -> None:
        self.stop()
        self._channel.close()
        self._supervisor.close()
        remove(self.folder)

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
            self._channel.settimeout(budget.left(building))
            try:
                chunk = self._channel.recv(min(size - len(data), 2**20))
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
