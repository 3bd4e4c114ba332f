"""Chooses an autotune config by its estimated time, and finishes compiling only those that may win."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

TIE = 1.03  # times within this factor are taken as equal, as a GPU's noise would make them


@dataclass(frozen=True)
class Contender:
    """An autotune config that has run once."""

    least_ms: float  # its time if it needs few registers, and spills none
    finish: Callable[[], float]  # compiles its machine code, and returns its time


def fastest(contenders: Sequence[Contender]) -> int:
    """The index of a config that no other beats by more than `TIE`. If none can run, it is the first."""
    waiting, best, best_ms = dict(enumerate(contenders)), 0, math.inf
    while waiting and (limit := TIE * min(contender.least_ms for contender in waiting.values())) < best_ms:
        at = next(at for at, contender in waiting.items() if contender.least_ms <= limit)
        if (ms := waiting.pop(at).finish()) < best_ms:
            best, best_ms = at, ms
    return best
