"""Skipping the bad rows or files of a task source, with a short report that is safe to print in a terminal."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from kernelgym.errors import UserError
from kernelgym.tasks.task import Task
from kernelgym.text import printable

Item = TypeVar("Item")
log = logging.getLogger(__name__)

_MAX_WARNINGS = 10


def read_valid(items: Iterable[tuple[str, Item]], read: Callable[[Item], Task], origin: str, unit: str) -> list[Task]:
    """Call `read` on each item, and log and skip the bad ones. Raise only if no task loads.

    Each item is paired with its location. `origin` names the source in messages, and `unit` is "row" or "file".
    """
    tasks, problems = [], []
    for where, item in items:
        try:
            tasks.append(read(item))
        except UserError as error:
            problems.append(f"{where}: {error}")
    if not tasks:
        reason = f"Every {unit} is bad, starting with {problems[0]}" if problems else f"It has no {unit}s."
        raise UserError(printable(f"No task loads from {origin}. {reason}"))
    for problem in problems[:_MAX_WARNINGS]:
        log.warning("Skipped %s", printable(problem))
    if len(problems) > _MAX_WARNINGS:
        log.warning("Skipped %d bad %ss of %s in all, and loaded %d.", len(problems), unit, origin, len(tasks))
    return tasks
