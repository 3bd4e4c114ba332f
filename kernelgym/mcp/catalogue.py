"""The tasks that a server offers, and the names by which a client may ask for them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import cache

from kernelgym.errors import UserError, suggest
from kernelgym.mcp.folders import Folders, absolute
from kernelgym.tasks import Task, load_tasks
from kernelgym.tasks.selection import FILTERS, SPLIT_OPTIONS, Selection
from kernelgym.tasks.sources import HUB, SETS
from kernelgym.text import printable

MAX_LISTED = 300
MAX_NAME_CHARS = 4096
_FILTER = re.compile(r":(\w+)=([^:]*)$")


class Catalogue:
    """The built-in tasks, and those of `sources`. A source that has filters offers only the tasks that pass them.

    A client's text never reaches `load_tasks` unless it names a built-in task. Its filters only narrow a loaded list.
    """

    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._sources = list(dict.fromkeys(sources))
        paths = {source: _split(source)[0] for source in self._sources if _is_path(source)}
        for path in paths.values():
            if not (path and absolute(path).exists()):
                raise UserError(f"No task file or folder at '{path}'. A setting is written as in grader.gpu=a100.")
        self._filtered = Folders(paths.values())  # read only on behalf of a whole source
        self._folders = Folders(source for source, path in paths.items() if source == path)
        self._load_once = cache(load_tasks)

    def task(self, name: str) -> Task:
        """Return the one task that a source, a name or a hash stands for."""
        task, *others = {task.hash: task for task in self._tasks(name)}.values()
        if others:
            some = ", ".join(self._names([task, *others[:4]], name))
            raise UserError(f"'{_quoted(name)}' holds {len(others) + 1} tasks. Name one of them, such as: {some}")
        return task

    def listing(self, source: str | None = None) -> str:
        """List a source's tasks, or those of all that the server was started with, by names that `task` takes."""
        if source:
            return self._listed(source)
        parts = []
        for given in self._sources or ["builtin"]:
            try:
                parts.append(self._listed(given))
            except UserError as error:
                parts.append(f"{given}: {error}")
        return "\n\n".join((*parts, f"The built-in sources are {', '.join(SETS)}."))

    def _listed(self, source: str) -> str:
        tasks = self._tasks(source)
        shown = tasks[:MAX_LISTED]
        levels = ("" if task.level is None else f"  (level {task.level})" for task in shown)
        lines = [name + level for name, level in zip(self._names(shown, source), levels, strict=True)]
        if more := len(tasks) - len(shown):
            lines.append(f"There are {more} more. Add filters to the source, as in :level=1, :id=1-50 or :name=*conv*")
        return "\n".join((f"{source} holds {len(tasks)} task{'s' * (len(tasks) > 1)}:", *lines))

    def _names(self, tasks: Sequence[Task], source: str) -> list[str]:
        """Return the shortest sure way to ask for each task of a source."""
        if built_in := _set_of(source):
            return [f"{built_in}/{task.name}" for task in tasks]
        counts = Counter(name for name, _ in {(task.name, task.hash) for task in self._served()})
        return [task.name if counts[task.name] == 1 and _is_name(task.name) else task.hash for task in tasks]

    def _tasks(self, source: str) -> list[Task]:
        if len(source) > MAX_NAME_CHARS or not source.isprintable() or not source:
            raise UserError("A task is given by its name or path, and not by its code. list_tasks gives the names.")
        for given in sorted(self._sources, key=len, reverse=True):
            rest, filters = _split(source.removeprefix(given))
            if source.startswith(given) and not rest:
                return _narrowed(self._given(given), filters, given)
        location, filters = _split(source)
        return _narrowed(self._at(location), filters, location)

    def _given(self, source: str) -> list[Task]:
        """Load a source that the server was started with."""
        if not _is_path(source):
            return self._load_once(source)
        path, filters = _split(source)
        return _narrowed((self._filtered if filters else self._folders).load(absolute(path)), filters, path)

    def _at(self, location: str) -> list[Task]:
        if _set_of(location):
            return self._load_once(location)
        if location and (path := self._folders.find(location)):
            return self._folders.load(path)
        names: list[str] = []
        for tasks in (self._served(), self._load_once("builtin")) if _is_name(location) else ():
            if found := [task for task in tasks if location in (task.name, task.hash)]:
                return found
            names += (task.name for task in tasks[:1000])
        close = "".join(f" Did you mean '{printable(name)}'?" for name in get_close_matches(location, names, 1))
        raise UserError(
            f"This server offers no task '{_quoted(location)}'.{close} It reads only built-in tasks, such as "
            f"builtin/softmax, and the sources that it was started with ({', '.join(self._sources) or 'none'}). "
            "list_tasks names them. To allow another file, folder or data set, the user must add it to the server's "
            "command, as in `kernelgym mcp FOLDER`, and restart it."
        )

    def _served(self) -> list[Task]:
        tasks = []
        for source in self._sources:
            with suppress(UserError):  # `listing` reports it, and the other sources still work
                tasks += self._given(source)
        return tasks


def _split(source: str) -> tuple[str, dict[str, str]]:
    """Separate a source's location from its filters. Unlike `load_tasks`, this looks at no file."""
    filters: dict[str, str] = {}
    while (last := _FILTER.search(source)) and last[1] not in filters:
        source, filters[last[1]] = source[: last.start()], last[2]
    return source, filters


def _narrowed(tasks: list[Task], filters: dict[str, str], location: str) -> list[Task]:
    for key in filters.keys() - (known := (*FILTERS, *SPLIT_OPTIONS)):
        raise UserError(f"There is no task filter '{_quoted(key)}'. {suggest(key, known)}")
    return Selection.parse(filters).apply(tasks, location)


def _set_of(source: str) -> str | None:
    """Return the built-in set that a source names, or names a task of."""
    name, _, task = _split(source)[0].partition("/")
    return name if name in SETS and (not task or _is_name(task)) else None


def _is_path(source: str) -> bool:
    return not (source.startswith(HUB) or _set_of(source))


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.+-]*", text))


def _quoted(text: str) -> str:
    return printable(text[:200])
