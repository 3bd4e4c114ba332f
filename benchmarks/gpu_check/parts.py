"""The parts in the order that they run, and what passes between a part and the harness."""

from dataclasses import dataclass, field
from typing import Any

MAX_PART_SECONDS = 470
# The grader's fallbacks, for a machine on which one of its mechanisms fails. None of them changes what is checked.
SWITCHES = ("grader.transport=host", "grader.sandbox=false", "grader.spare_runner=false")


@dataclass(frozen=True)
class Part:
    """One group of checks: a module whose `run(settings)` yields them. It must finish in time with none failed."""

    name: str
    seconds: float  # its budget; it may also use what earlier parts have left of theirs
    package: str = "benchmarks.gpu_check"
    language: bool = False  # it is for the optional kernel language of its name, which a machine need not have

    @property
    def module(self) -> str:
        return f"{self.package}.{'languages' if self.language else self.name}"


# This part runs first in every run. A new machine can be slow to load torch, so it may borrow time from the next.
MACHINE, MACHINE_EXTRA_SECONDS = Part("machine", 60), 60
PARTS = (
    Part("doctor", 180),
    Part("cases", 300),
    Part("timing", 120),
    Part("kernelbench", 250),
    Part("cost", 150),
    Part("training", 430),
    Part("backward", 190),
    *(Part(name, 90, language=True) for name in ("helion", "tilelang", "cute")),
)


@dataclass(frozen=True)
class Settings:
    """The settings that the harness passes to each part. A part runs in an empty temporary folder."""

    device: str
    kernelbench: str | None = None  # the absolute path of a checkout
    switches: list[str] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)  # what the `machine` part found
    part: str = ""  # the name of the part that is running

    @property
    def short(self) -> bool:
        """Whether to run the short form, which tries the harness out without a GPU."""
        return self.device == "sim"

    @property
    def overrides(self) -> list[str]:
        """The config overrides for every command and grader that a part starts."""
        return [f"grader.device={self.device}", *self.switches]

    @property
    def timing_source(self) -> str:
        """The `timing_source` that every correct verdict must have."""
        return "estimated" if self.short else "measured"


@dataclass(frozen=True)
class Check:
    """One result of a part, which is one row of the table."""

    name: str
    passed: bool | None  # None if it is reported without being judged
    found: str
    figures: dict[str, Any] = field(default_factory=dict)
    detail: bool = False  # the table shows it only if it failed


class SkippedError(Exception):
    """A part cannot run because an input is missing. The message says how to supply that input."""


def within(ratio: float, factor: float) -> bool:
    """Whether `ratio` is no further from 1 than `factor`, either way."""
    return 1 / factor <= ratio <= factor
