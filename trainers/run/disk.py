"""Writing files so that neither a crash nor a full disk leaves a partial one under its real name."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelgym.errors import InfraError

# safetensors and torch report a failed write in exceptions of their own, with no errno. Only the text tells.
_FAILED_WRITE = re.compile(
    "No space left on device|Disk quota exceeded|File too large|Read-only file system|file write failed|unexpected pos"
)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write within the block into an `InfraError` that names `path`."""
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
    """Yield a temporary path for a file or folder, which is renamed to `path` once it is complete on disk."""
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


def write_atomically(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def discard(path: Path) -> None:
    """Delete a file or folder. It is renamed first, so that a crash cannot leave part of it under its real name."""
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
