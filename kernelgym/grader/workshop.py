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
from kernelgym.grader.orders import our_failure
from kernelgym.runner.nursery import Template
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

Result = TypeVar("Result")
log = logging.getLogger(__name__)
TRIES = 2


class Workshop:
    def __init__(self, config: GraderConfig) -> None:
        self._config = config
        self._template = Template(config.backend)
        self._lock = threading.RLock()
        self._closed = False
        self._tools_work = config.backend == "triton"

    def close(self) -> None:
        self._closed = True
        self._template.close()

    def _retrying(self, task: Task, attempt: Callable[[], Result]) -> Result | Verdict:
        with self._lock:
            for _ in range(TRIES):
                try:
                    return attempt()
                except (InfraError, OSError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
                    failure = our_failure(task, error)
                if self._closed:
                    break
                self._restart()
            return failure

    def _unless_our_tools_fail(
        self, task: Task, result: Result, try_example: Callable[[], str | None]
    ) -> Result | Verdict:
        """Extensions rest on the system's tools. So none is blamed for not building until the prompt's example has."""
        if self._tools_work or not (isinstance(result, Verdict) and result.status is Status.COMPILE_ERROR):
            return result
        if complaint := try_example():
            return our_failure(task, f"even the prompt's example does not build here. {complaint}")
        self._tools_work = True
        return result

    def _containment_gaps(self) -> tuple[str, ...]:
        gaps = self._template.containment_gaps()
        if not self._config.sandbox:
            return ("all",)
        if gaps:
            _announce_gaps(gaps)
        return gaps

    def _restart(self) -> None:
        self._template.close()
        self._template = Template(self._config.backend)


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
