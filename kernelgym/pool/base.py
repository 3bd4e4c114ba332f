"""What every pool offers, whether its workers are its own or a service's."""

import threading
from collections import defaultdict
from concurrent.futures import Future
from typing import Protocol, Self

from kernelgym.grader.tool_messages import ToolKind, ToolResult
from kernelgym.tasks import Task
from rewards.verdict import Verdict

CLOSE_SECONDS = 5  # the longest that `close` waits for a pool's threads


class BasePool(Protocol):
    """Anything that takes submissions from any thread, and delivers each verdict through a future."""

    def submit(self, task: Task, reply: str, *, evaluation: bool = False, screen: bool = False) -> Future[Verdict]:
        """Queue a reply for grading. The future can be cancelled.

        With `screen`, the verdict is `task_error` if zeros or a copy of an input would pass the task under `strict`.
        The future raises `PluginError` if one of `grader.rules` fails.
        """

    def run_tool(
        self, task: Task, kind: ToolKind, solution: str = "", script: str = "", *, evaluation: bool = False
    ) -> Future[ToolResult]:
        """Queue a tool's work. `solution` is bare source. The future can be cancelled."""

    def metrics(self) -> dict[str, float]:
        """Return the figures that `docs/pool.md` lists. Counts are since the last call."""

    def close(self) -> None:
        """Cancel every submission that has no verdict yet, and refuse new ones."""

    def __deepcopy__(self, _: object) -> Self:
        return self  # Gymnasium copies an environment's arguments, and a pool among them is meant to be shared

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Counters:
    """Named totals that any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: defaultdict[str, float] = defaultdict(float)

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def take(self) -> dict[str, float]:
        """Return the totals, and start again from zero."""
        with self._lock:
            totals, self._totals = self._totals, defaultdict(float)
        return totals
