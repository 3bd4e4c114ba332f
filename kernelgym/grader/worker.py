"""What `DeviceWorker` and `Compiler` have in common."""

import logging
import threading
from collections.abc import Callable
from functools import cache
from typing import TypeVar

from kernelgym.config import GraderConfig
from kernelgym.devices.torch_errors import as_device_errors
from kernelgym.grader.blame import retry_our_failures
from kernelgym.grader.messages import ProbeFailure, infra_verdict
from kernelgym.runner.fork_client import ForkServer
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class BaseWorker:
    """The owner of a fork server, which it restarts after any failure of the grader's own."""

    def __init__(self, config: GraderConfig, fork_server: ForkServer | None = None) -> None:
        self.config, self.closed = config, False
        self.fork_server = fork_server or ForkServer(config.backend)
        self._lock = threading.RLock()
        self._tools_work = not config.backend_spec.system_tools

    def close(self) -> None:
        self.closed = True
        self.fork_server.close()

    def _retrying(self, task: Task, attempt: Callable[[], Result]) -> Result | Verdict:
        with self._lock:
            return retry_our_failures(task, as_device_errors()(attempt), self._restart)

    def _restart(self) -> bool:
        if not self.closed:
            self.fork_server.restart()
        return not self.closed

    def _unless_our_tools_fail(
        self, task: Task, result: Result, try_example: Callable[[], ProbeFailure | None]
    ) -> Result | Verdict:
        """Turn a compile error into `infra_error` if the system's compilers cannot even build the prompt's example."""
        if self._tools_work or not (isinstance(result, Verdict) and result.status is Status.COMPILE_ERROR):
            return result
        if failure := try_example():
            return infra_verdict(task, f"even the prompt's example does not build here. {failure.reason}")
        self._tools_work = True
        return result

    def _containment_gaps(self) -> tuple[str, ...]:
        gaps = self.fork_server.containment_gaps()
        if not self.config.sandbox:
            return ("all",)
        if gaps:
            _announce_gaps(gaps)
        return gaps


@cache
def _announce_gaps(gaps: tuple[str, ...]) -> None:
    log.warning("This system lacks user namespaces or Landlock, so solutions are not kept from: %s.", ", ".join(gaps))
