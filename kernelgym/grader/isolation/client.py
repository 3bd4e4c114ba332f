"""A worker's handle on one referee's process. It enforces the task's time limit, and lends the referee its runners."""

import os
import pickle
import signal
import socket
import sys
import time
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.sim import Sim
from kernelgym.errors import InfraError
from kernelgym.grader.blame import RefereeLostError
from kernelgym.grader.custom_rules import FindFlags
from kernelgym.grader.isolation.wire import (
    MESSAGES,
    ApplyRules,
    Borrow,
    Done,
    GiveBack,
    Running,
    Start,
    WaitForSpares,
    read_frame,
)
from kernelgym.grader.referee import Answer, Call
from kernelgym.runner.client import START_SECONDS, Runner
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.scratch import Artefacts, SourceBundle
from kernelgym.runner.wire import Cap, RunnerSpec, frame

MAX_BORROWED = 4


def call_seconds(config: GraderConfig) -> float:
    """The longest that a referee's call may take: four runners for each size, twice over, and the task's own code."""
    each_size = 8 * (config.timeout + config.build_timeout) + 8 * config.task_seconds
    return START_SECONDS + (2 + config.other_shapes) * each_size


class RefereeProcess:
    """A process that runs one task. Between calls it is frozen, along with any thread that the task has started."""

    def __init__(
        self, config: GraderConfig, seed: int, device: Device, fork_server: ForkServer, rules: FindFlags
    ) -> None:
        self._config, self._device, self._fork_server, self._rules = config, device, fork_server, rules
        self._borrowed: dict[int, tuple[Runner, SourceBundle, ExitStack]] = {}
        self._numbers = count()
        # A task's runners build helper libraries that later runners load. A sandboxed task keeps those to itself.
        self._helpers: Artefacts | None = {} if config.sandbox_tasks else None
        self._running: str | None = None
        self._ran_solution, self._is_new = False, True
        # Tensors that are copied through the host count as this process's memory too.
        staged_gb = device.gpu.memory_gb if config.transport == "host" else 0
        self._memory_bytes = (config.task_gb + staged_gb) * 2**30
        with ExitStack() as stack:
            self._process = stack.enter_context(fork_server.referee(config.sandbox_tasks, self._memory_bytes))
            stack.callback(self._give_back_all)
            self._start(seed)
            self.close = stack.pop_all().close

    def answer(self, call: Call) -> Answer:
        """Make a call. Raise `RefereeLostError` if the process ends or passes a limit."""
        self._process.resume()
        answer = self._exchange(call, call_seconds(self._config))
        self._is_new = False
        self._give_back_all()
        self._process.pause()
        return answer

    def _start(self, seed: int) -> None:
        config, device = self._config, self._device
        start = Start(
            config,
            seed,
            device.shown_alone(),
            torch.get_num_threads(),
            ({} if config.sandbox_tasks else dict(os.environ)) | device.runner_environment(),
            str(Path.cwd()),
            sys.path,
        )
        with Path(os.devnull).open("wb") as nowhere:
            socket.send_fds(self._process.channel, [b"!"], [nowhere.fileno() if config.sandbox_tasks else 2])
        try:
            failure = self._exchange(start, START_SECONDS).failure
        except RefereeLostError as loss:
            failure = str(loss)
        if failure:
            raise InfraError(f"a referee did not start: {failure}")

    def _exchange(self, call: Call | Start, seconds: float) -> Answer:
        """Send a call, and serve the referee's requests until it answers."""
        channel, deadline = self._process.channel, time.monotonic() + seconds
        self._running, self._ran_solution, task_deadline = None, False, deadline
        self._send(call)
        while True:
            if self._running:
                limit = task_deadline
            else:  # with a runner, the referee is silent for as long as the solution's own limits allow
                limit = deadline if self._borrowed else time.monotonic() + START_SECONDS + self._config.task_seconds
            channel.settimeout(max(min(limit, deadline) - time.monotonic(), 1e-9))
            try:
                message = MESSAGES.validate_json(read_frame(channel))
            except TimeoutError:
                raise self._overdue() from None
            except (EOFError, OSError):
                raise self._death() from None
            if time.monotonic() > deadline:
                raise self._overdue()
            match message:
                case Done():
                    return message.answer
                case Running():
                    self._running, task_deadline = message.what, time.monotonic() + self._config.task_seconds
                case Borrow():
                    self._lend(message)
                case GiveBack():
                    self._send(self._take_back(message))
                case ApplyRules():
                    self._send(self._rules(message.evidence))
                case WaitForSpares():
                    self._fork_server.wait_for_spares()
                    self._send(None)

    def _lend(self, request: Borrow) -> None:
        """Start a runner. Its device, sandbox and limits come from the config, whatever the referee might want."""
        if len(self._borrowed) >= MAX_BORROWED:
            raise InfraError("a referee asked for too many runners")
        artefacts = {os.fsdecode(name): data for name, data in request.artefacts}
        bundle = SourceBundle(request.source.decode(), artefacts, request.is_task)
        device = Sim(request.simulated) if request.simulated else self._device
        config, stack = self._config, ExitStack()
        cap = Cap(config.memory_gb * 2**30, min(request.arena_bytes, int(self._memory_bytes)))
        spec = RunnerSpec(device, config.sandbox)
        runner = stack.enter_context(self._fork_server.prepared(spec, cap, config.spare_runner, bundle, self._helpers))
        self._borrowed[number := next(self._numbers)] = runner, bundle, stack
        self._ran_solution |= not request.is_task
        self._send(number)
        socket.send_fds(self._process.channel, [b"!"], runner.descriptors())

    def _take_back(self, message: GiveBack) -> Artefacts | None:
        runner, bundle, stack = self._borrowed.pop(message.number)
        with closing(stack):
            if message.collect:
                self._fork_server.collect(runner, bundle, self._helpers)
        return bundle.artefacts if message.collect else None

    def _give_back_all(self) -> None:
        while self._borrowed:
            self._borrowed.popitem()[1][2].close()

    def _send(self, value: object) -> None:
        self._process.channel.settimeout(START_SECONDS)
        try:
            self._process.channel.sendall(frame(pickle.dumps(value)))
        except OSError:
            raise self._death() from None

    def _overdue(self) -> RefereeLostError:
        if not self._running:
            return RefereeLostError("it stopped answering", False, self._ran_solution)
        reason = f"{self._running} took more than {self._config.task_seconds:g} seconds (grader.task_timeout)"
        return RefereeLostError(reason, True, self._ran_solution, certain=self._is_new and not self._ran_solution)

    def _death(self) -> Exception:
        how, exit_code = self._process.stop()
        if not how:
            return InfraError("a referee's supervisor ended without a word")
        over_limit, in_task = exit_code is None, bool(self._running)
        reason = f"its process {how}" + (f" in {self._running}" if in_task else "")
        reason += " (grader.task_memory_gb)" if "memory" in how else ""
        if exit_code is not None and exit_code >= 0:  # no solution can make it exit
            return RefereeLostError(reason, in_task, ran_solution=False, certain=in_task)
        alone = self._is_new and not self._ran_solution
        certain = alone and (over_limit or (in_task and exit_code != -signal.SIGKILL))
        return RefereeLostError(reason, in_task, self._ran_solution, certain)
