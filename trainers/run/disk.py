"""Writing so that neither a crash nor a full disk leaves half of anything."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelgym.errors import InfraError

# safetensors and torch report a failed write in exceptions of their own.
_FAILED_WRITE = re.compile(
    "No space left on device|Disk quota exceeded|File too large|Read-only file system|file write failed|unexpected pos"
)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except InfraError:
        raise
    except BaseException as error:  # PyTorch's CheckpointException is no Exception
        if not (match := _FAILED_WRITE.search(str(error))):
            raise
        cause = match[0] if match[0][0].isupper() else "the write failed, as it does when the disk is full"
        raise InfraError(f"Cannot write {path}: {cause}. Make room, and go on with --resume.") from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write a file or folder at the path that this gives. It takes its real name only when it is whole on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _delete(partial)
            yield partial
            make_durable(partial)
            partial.rename(path)
            _sync(path.parent)
    finally:
        _delete(partial)


def discard(path: Path) -> None:
    """It loses its name first, so that no part of it is ever taken for the whole."""
    if path.exists():
        _delete(partial := path.with_name(f".{path.name}.partial"))
        _delete(path.rename(partial))


def clear_partials(folder: Path) -> None:
    for partial in folder.glob(".*.partial"):
        _delete(partial)


def make_durable(path: Path) -> None:
    for part in (*(path.rglob("*") if path.is_dir() else ()), path):
        _sync(part)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()
