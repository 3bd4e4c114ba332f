"""The result of one of the doctor's checks."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    """Whether a check passed."""

    OK = "ok"
    NOTE = "note"  # something is missing that this config does not need
    FAILED = "FAILED"


@dataclass(frozen=True)
class Finding:
    """One row of the doctor's table: what a check found, and what to do about it."""

    result: Result
    found: str
    remedy: str = ""
    log: str = ""  # for the bug report alone


Check = tuple[str, Callable[[], Finding]]
