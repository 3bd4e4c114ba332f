"""Keeps a solution's runners from one workload to the next, so that it is imported and compiled once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from kernelgym.backends.base import Mode
from kernelgym.runner.client import Budget, Runner

MAX_KEPT = 2  # a referee may borrow four runners, and a stage may need two more


class KeptRunners:
    """A runner for each key, which stands for the settings that a runner cannot change once it has started."""

    def __init__(self, arena_bytes: int) -> None:
        self.arena_bytes = arena_bytes
        self._idle: dict[Hashable, tuple[Runner, ExitStack]] = {}
        self._busy: set[Hashable] = set()

    def can_lend(self, key: Hashable, arena_bytes: int) -> bool:
        has_room = key in self._idle or len(self._idle) + len(self._busy) < MAX_KEPT
        return has_room and key not in self._busy and arena_bytes <= self.arena_bytes

    @contextmanager
    def lend(
        self, key: Hashable, start: Callable[[], AbstractContextManager[Runner]], mode: Mode, budget: Budget
    ) -> Iterator[Runner]:
        """Lend the kept runner, or start one. It is kept again unless the block raises."""
        runner, lifetime = self._idle.pop(key, (None, ExitStack()))
        self._busy.add(key)
        try:
            with lifetime:
                if runner:
                    runner.next_workload(mode, budget)
                else:
                    runner = lifetime.enter_context(start())
                yield runner
                self._idle[key] = runner, lifetime.pop_all()
        finally:
            self._busy.remove(key)

    def close(self) -> None:
        with ExitStack() as stack:
            while self._idle:
                stack.push(self._idle.popitem()[1][1])
