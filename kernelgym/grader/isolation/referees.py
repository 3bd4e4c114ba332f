"""The referees that a worker keeps, one for each of its recent tasks."""

from collections import OrderedDict
from typing import Protocol

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.grader.custom_rules import FindFlags
from kernelgym.grader.isolation.client import RefereeProcess
from kernelgym.grader.referee import Answer, Call
from kernelgym.runner.fork_client import ForkServer
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task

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

    def __init__(
        self, config: GraderConfig, seed: int, device: Device, fork_server: ForkServer, rules: FindFlags
    ) -> None:
        self._rules = rules
        self._config, self._seed, self._device, self._fork_server = config, seed, device, fork_server
        self._process_bytes, self._budget = device.process_bytes, (config.reuse_gb + KEPT_GB) * 2**30
        self._kept: OrderedDict[str, tuple[RefereeProcess, int]] = OrderedDict()  # each with the bytes that it holds

    def answer(self, call: Call) -> Answer:
        kept = self._kept.pop(call.task.hash, None)
        self._evict(keep=0)  # or a large task would crowd the solutions of the next one
        process = kept[0] if kept else self._start(call.task)
        try:
            answer = process.answer(call)
        except BaseException:
            process.close()
            raise
        if answer.held_bytes is None:
            process.close()
            return answer
        self._kept[call.task.hash] = process, self._process_bytes + answer.held_bytes
        self._evict(keep=1)
        return answer

    def hashes(self) -> frozenset[str]:
        return frozenset(self._kept)

    def clear(self) -> None:
        while self._kept:
            self._kept.popitem()[1][0].close()

    def _start(self, task: Task) -> RefereeProcess:
        # A task can read its referee's seed. One that is not trusted must not learn other tasks' hidden inputs from it.
        seed = derive_seed(self._seed, "sandboxed", task.hash) if self._config.sandbox_tasks else self._seed
        return RefereeProcess(self._config, seed, self._device, self._fork_server, self._rules)

    def _evict(self, keep: int) -> None:
        while len(self._kept) > keep and sum(held for _, held in self._kept.values()) > self._budget:
            self._kept.popitem(last=False)[1][0].close()
