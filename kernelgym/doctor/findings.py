"""What one of the doctor's checks comes to."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Result(StrEnum):
    OK = "ok"
    NOTE = "note"  # something is missing that this config does not need
    FAILED = "FAILED"


@dataclass(frozen=True)
class Finding:
    result: Result
    found: str
    remedy: str = ""
    log: str = ""  # for the bug report alone


Check = tuple[str, Callable[[], Finding]]
