"""Finds out where an error arose, which tells a language's compiler from the solution's own Python."""

import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from kernelgym.devices.cuda_shim import needs_real_gpu

MAX_LINES, MAX_LINE_CHARS = 4, 300


def causes(error: BaseException) -> list[BaseException]:
    """An error, followed by those that it was raised from."""
    found = [error]
    while (cause := found[-1].__cause__) is not None and cause not in found:
        found.append(cause)
    return found


def passed_through(error: BaseException, *places: Path) -> bool:
    """Whether an error, or one that caused it, came through any of these files or folders."""
    return any(file.is_relative_to(place) for file in _files(error) for place in places)


def is_missing_from(error: BaseException, package: str) -> bool:
    """Whether an error is about a name that one of a package's modules does not have."""
    module = error.obj if isinstance(error, AttributeError) else None
    return isinstance(module, ModuleType) and module.__name__.partition(".")[0] == package


def lacks_gpu(error: BaseException) -> bool:
    """Whether an error, or one that caused it, arose only because this runner has no GPU."""
    return any(map(needs_real_gpu, causes(error)))


def shortened(message: str) -> str:
    """The first few lines of a message that say something."""
    lines = [line.strip() for line in message.split("\n") if line.strip()]
    return "\n".join(line[:MAX_LINE_CHARS] for line in lines[:MAX_LINES])


def _files(error: BaseException) -> Iterator[Path]:
    for cause in causes(error):
        yield from (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(cause.__traceback__))
