"""The parts in the order that they run, and what passes between a part and the harness."""

from dataclasses import dataclass, field
from typing import Any

MAX_PART_SECONDS = 470
# The grader's fallbacks, for a machine on which one of its mechanisms fails. None of them changes what is checked.
SWITCHES = ("grader.transport=host", "grader.sandbox=false", "grader.spare_runner=false")


@dataclass(frozen=True)
class Part:
    """A module whose `run(settings)` yields checks. It passes if it finishes in time and none of them fails."""

    name: str
    seconds: float  # its budget; it may also use what earlier parts have left of theirs
    package: str = "benchmarks.gpu_check"

    @property
    def module(self) -> str:
        return f"{self.package}.{self.name}"


# It comes before the others in every run. A new machine can take long to load torch, which they then make up for.
MACHINE, MACHINE_EXTRA_SECONDS = Part("machine", 60), 60
PARTS = (
    Part("doctor", 180),
    Part("cases", 300),
    Part("timing", 120),
    Part("kernelbench", 250),
    Part("cost", 150),
    Part("training", 430),
)


@dataclass(frozen=True)
class Settings:
    """What a part is told. Its working folder is empty, and is removed afterwards."""

    device: str
    kernelbench: str | None = None  # the absolute path of a checkout
    switches: list[str] = field(default_factory=list)
    machine: dict[str, Any] = field(default_factory=dict)  # what the `machine` part found

    @property
    def short(self) -> bool:
        """Whether to run the short form, which tries the harness out without a GPU."""
        return self.device == "sim"

    @property
    def overrides(self) -> list[str]:
        """For every command, and every grader."""
        return [f"grader.device={self.device}", *self.switches]

    @property
    def timing_source(self) -> str:
        """What every verdict must say of its times."""
        return "estimated" if self.short else "measured"


@dataclass(frozen=True)
class Check:
    """One finding of a part."""

    name: str
    passed: bool | None  # None if it is reported without being judged
    found: str
    figures: dict[str, Any] = field(default_factory=dict)
    detail: bool = False  # the table shows it only if it failed


class SkippedError(Exception):
    """A part lacks its input. The message says how to supply that."""


def within(ratio: float, factor: float) -> bool:
    """Whether `ratio` is no further from 1 than `factor`, either way."""
    return 1 / factor <= ratio <= factor
