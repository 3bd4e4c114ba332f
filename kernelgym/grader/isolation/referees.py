"""The referees that a worker keeps, one for each of its recent tasks."""

from collections import OrderedDict
from typing import Protocol

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.grader.isolation.client import RefereeProcess
from kernelgym.grader.referee import Answer, Call
from kernelgym.runner.fork_client import ForkServer

KEPT_GB = 2  # for the processes themselves and their tasks' weights, beside `grader.reuse_gb`


class Referees(Protocol):
    """Where a worker sends its calls."""

    def answer(self, call: Call) -> Answer:
        """Have the referee of the call's task answer it."""

    def hashes(self) -> frozenset[str]:
        """The tasks that have a referee."""

    def clear(self) -> None:
        """Drop all that is kept between solutions."""


class RefereeProcesses(Referees):
    """A process for each task. The least recently used are ended when together they hold too much memory."""

    def __init__(self, config: GraderConfig, seed: int, device: Device, fork_server: ForkServer) -> None:
        self._start = lambda: RefereeProcess(config, seed, device, fork_server)
        self._process_bytes, self._budget = device.process_bytes, (config.reuse_gb + KEPT_GB) * 2**30
        self._kept: OrderedDict[str, tuple[RefereeProcess, int]] = OrderedDict()  # each with the bytes that it holds

    def answer(self, call: Call) -> Answer:
        process, _ = self._kept.pop(call.task.hash, None) or (self._start(), 0)
        try:
            answer = process.answer(call)
        except BaseException:
            process.close()
            raise
        if answer.held_bytes is None:
            process.close()
            return answer
        self._kept[call.task.hash] = process, self._process_bytes + answer.held_bytes
        while len(self._kept) > 1 and sum(held for _, held in self._kept.values()) > self._budget:
            self._kept.popitem(last=False)[1][0].close()
        return answer

    def hashes(self) -> frozenset[str]:
        return frozenset(self._kept)

    def clear(self) -> None:
        while self._kept:
            self._kept.popitem()[1][0].close()
