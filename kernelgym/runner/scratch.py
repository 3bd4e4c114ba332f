"""A runner's private folder. Whatever a runner has done to it, the referee must be able to read and remove it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

SOURCE_FILE = "solution.py"
CACHE = "built"
MAX_FILE_BYTES = 2**30
MAX_FILES = 50_000
MAX_DEPTH = 32
MAX_ARTEFACT_BYTES = 2**27  # files beyond this limit are compiled again
_HELPER = "cuda_utils"  # Triton builds this with gcc in every empty cache, and loads it before the solution
_INDEX, _HERE = "__grp__", b"\0"  # Triton's index of a kernel's files has absolute paths, so a moved one would miss

Artefacts = dict[str, bytes]  # a compiler's cache, by FOLDER/FILE


@dataclass
class SourceBundle:
    """A solution's source and build cache. Nothing else passes from one of its runners to the next."""

    source: str
    artefacts: Artefacts = field(default_factory=dict)
    trusted: bool = False  # it holds a task, and no solution

    def unpack(self, folder: Path, helpers: Artefacts) -> None:
        (folder / SOURCE_FILE).write_text(self.source, encoding="utf-8")
        reserved = {Path(name).parent for name in helpers}
        own = {name: data for name, data in self.artefacts.items() if Path(name).parent not in reserved}
        for name, data in (own | helpers).items():
            path = folder / CACHE / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.replace(_HERE, bytes(folder)) if _INDEX in name else data)

    def collect(self, folder: Path) -> None:
        """Read the build cache from a folder. The runner must have ended, or it could swap a checked file."""
        self.artefacts, room = {}, MAX_ARTEFACT_BYTES
        with suppress(OSError):
            for file in islice(_cached_files(folder / CACHE), MAX_FILES):
                name = f"{Path(file.path).parent.name}/{file.name}"
                if (room := room - file.stat().st_size) < 0:
                    break
                if self.trusted or _HELPER not in name:
                    data = Path(file.path).read_bytes()
                    self.artefacts[name] = (
                        data.replace(_HERE, b"").replace(bytes(folder), _HERE) if _INDEX in name else data
                    )

    @property
    def helpers(self) -> Artefacts:
        return {name: data for name, data in self.artefacts.items() if self.trusted and _HELPER in name}


def _cached_files(cache: Path) -> Iterator[os.DirEntry[str]]:
    """Yield only regular files. A link could lead to any of the referee's files, and a pipe would hang the referee."""
    for entry in () if cache.is_symlink() else list(os.scandir(cache)):
        if entry.is_dir(follow_symlinks=False):
            yield from (file for file in list(os.scandir(entry)) if file.is_file(follow_symlinks=False))


def remove(path: Path) -> None:
    """Remove a file or a folder, without following links."""
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except (OSError, RecursionError):  # folders without permissions, or nested too deep for Python
        for command in ("chmod", "-R", "u+rwx"), ("rm", "-rf"):
            if not path.is_symlink():
                subprocess.run([*command, path], capture_output=True, check=False)


def is_overfull(folder: Path) -> bool:
    files = size = 0
    for parent, folders, names in os.walk(folder):
        files += len(folders) + len(names)
        if files > MAX_FILES or len(Path(parent).parts) - len(folder.parts) > MAX_DEPTH:
            return True
        for name in names:
            with suppress(OSError):
                size += Path(parent, name).lstat().st_size
    return size > 2 * MAX_FILE_BYTES
