"""Reads tasks from the files and folders that the server was started with, and from nowhere else."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.tasks import Task, load_tasks
from kernelgym.tasks.problems.loading import problem_at
from kernelgym.tasks.tables import READERS

Stamp = list[tuple[Path, int, int]]  # each file, the time of its last change, and its size
_SUFFIXES = (".py", *READERS)


class Folders:
    """Some files and folders. A path outside them is never looked at, so no reply can depend on whether it exists."""

    def __init__(self, roots: Iterable[str]) -> None:
        self._given = [absolute(root) for root in roots]
        self._real = [_real(root) for root in self._given]
        self._loaded: dict[Path, tuple[Stamp, list[Task]]] = {}

    def find(self, name: str) -> Path | None:
        """Return the allowed path of this name. A relative one starts at the working folder, or else at a root."""
        descends = Path(name).parts and ".." not in Path(name).parts
        paths = (absolute(name, start) for start in (Path.cwd(), *(self._given if descends else ())))
        allowed = (path for path in paths if self._is_below(path) and not self._leads_out(path))
        return next(filter(os.path.exists, allowed), None)

    def load(self, path: Path) -> list[Task]:
        """Load the tasks at an allowed path, anew if a file has changed. A link that leads out is skipped."""
        files = list(self._files_read(path, set()))
        if any(map(self._leads_out, files)):
            return self._load_parts(path)
        stamp = list(_stamp(files))
        if path not in self._loaded or self._loaded[path][0] != stamp:
            self._loaded[path] = stamp, load_tasks(path)
        return self._loaded[path][1]

    def _files_read(self, path: Path, entered: set[Path]) -> Iterator[Path]:
        """Yield a path and all that loading it may read. A link that leads out is yielded and not followed."""
        yield path
        if problem := problem_at(path):
            yield problem.workloads
        if not self._leads_out(path) and (real := _real(path)) not in entered:
            entered.add(real)
            for part in _parts(path):
                yield from self._files_read(part, entered)

    def _load_parts(self, path: Path) -> list[Task]:
        """Load each part of a folder by itself, so that the loader meets no link that leads out."""
        tasks = []
        for part in _parts(path):
            if not (self._leads_out(part) or (part.is_symlink() and part.is_dir())):
                with suppress(UserError):
                    tasks += self.load(part)
        if not tasks:
            raise UserError(f"{path} needs a link that leads outside. To allow it, add its target to `kernelgym mcp`.")
        return tasks

    def _is_below(self, path: Path) -> bool:
        return any(map(path.is_relative_to, (*self._given, *self._real)))

    def _leads_out(self, path: Path) -> bool:
        return self._is_below(path) and not any(map(_real(path).is_relative_to, self._real))


def absolute(name: str, start: Path = Path()) -> Path:
    """Resolve `~` and `..` without looking at any file."""
    return Path(os.path.abspath(start / os.path.expanduser(name)))  # noqa: PTH100, PTH111


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop of links


def _parts(path: Path) -> list[Path]:
    """List what the loader may read in a folder."""
    with suppress(OSError):
        visible = (part for part in path.iterdir() if not part.name.startswith((".", "__")))
        parts = (part for part in visible if part.suffix.lower() in _SUFFIXES or os.path.isdir(part))  # noqa: PTH112
        return sorted(parts)
    return []


def _stamp(files: Iterable[Path]) -> Iterator[tuple[Path, int, int]]:
    for file in files:
        with suppress(OSError):
            status = file.stat()
            yield file, status.st_mtime_ns, status.st_size
