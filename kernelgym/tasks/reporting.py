"""Telling the user about their data: briefly, and without letting it drive their terminal."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from kernelgym.errors import UserError
from kernelgym.tasks.task import Task
from kernelgym.text import printable

Item = TypeVar("Item")
log = logging.getLogger(__name__)

_SHOWN = 10


def keep_good(items: Iterable[tuple[str, Item]], read: Callable[[Item], Task], place: str, unit: str) -> list[Task]:
    """Read each item, which follows the words that locate it. A bad one is logged, and costs only itself."""
    tasks, problems = [], []
    for where, item in items:
        try:
            tasks.append(read(item))
        except UserError as error:
            problems.append(f"{where}: {error}")
    if not tasks:
        reason = f"Every {unit} is bad, starting with {problems[0]}" if problems else f"It has no {unit}s."
        raise UserError(printable(f"No task loads from {place}. {reason}"))
    for problem in problems[:_SHOWN]:
        log.warning("Skipped %s", printable(problem))
    if len(problems) > _SHOWN:
        log.warning("Skipped %d bad %ss of %s in all, and loaded %d.", len(problems), unit, place, len(tasks))
    return tasks
