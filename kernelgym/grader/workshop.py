"""What a compiler and a referee have in common: a template for runners, which is replaced when it fails."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

import torch

from kernelgym.config import GraderConfig
from kernelgym.errors import InfraError, KilledError
from kernelgym.grader.messages import ProbeFailure, infra_verdict
from kernelgym.runner.fork_client import ForkServer
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

Result = TypeVar("Result")
log = logging.getLogger(__name__)
TRIES = 2


class Workshop:
    def __init__(self, config: GraderConfig, fork_server: ForkServer | None = None) -> None:
        self.config = config
        self.fork_server = fork_server or ForkServer(config.backend)
        self._lock = threading.RLock()
        self.closed = False
        self._tools_work = config.backend == "triton"

    def close(self) -> None:
        self.closed = True
        self.fork_server.close()

    def _retrying(self, task: Task, attempt: Callable[[], Result]) -> Result | Verdict:
        with self._lock:
            for _ in range(TRIES):
                try:
                    return attempt()
                except (InfraError, OSError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
                    failure = infra_verdict(task, error)
                if self.closed:
                    break
                self._restart()
            return failure

    def _unless_our_tools_fail(
        self, task: Task, result: Result, try_example: Callable[[], ProbeFailure | None]
    ) -> Result | Verdict:
        """Extensions rest on the system's tools. So none is blamed for not building until the prompt's example has."""
        if self._tools_work or not (isinstance(result, Verdict) and result.status is Status.COMPILE_ERROR):
            return result
        if complaint := try_example():
            return infra_verdict(task, f"even the prompt's example does not build here. {complaint.reason}")
        self._tools_work = True
        return result

    def _containment_gaps(self) -> tuple[str, ...]:
        gaps = self.fork_server.containment_gaps()
        if not self.config.sandbox:
            return ("all",)
        if gaps:
            _announce_gaps(gaps)
        return gaps

    def _restart(self) -> None:
        self.fork_server.restart()


def again_if_killed(attempt: Callable[[], Result]) -> Result:
    """When others fill the machine's memory, Linux kills a runner first. So one such death proves nothing."""
    with suppress(KilledError):
        return attempt()
    try:
        return attempt()
    except KilledError as error:
        raise error.scored from None


@cache
def _announce_gaps(gaps: tuple[str, ...]) -> None:
    log.warning("This system lacks user namespaces or Landlock, so solutions are not kept from: %s.", ", ".join(gaps))
