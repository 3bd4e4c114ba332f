"""The task set `opaque-chains`, on which the tiny policy learns to use a tool.

One operator of each chain is picked by the checksum of a key. The source does not show which, and a profile does.
"""

import zlib
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, permutations

from kernelgym.tasks.synth.chains import STEPS, Chain, Step

COUNT = 1800
ACTIVATIONS = tuple(step for step in STEPS if step.name in ("relu", "sigmoid", "abs", "sin", "square"))
# These lose nothing of their input, so a wrong activation always gives a wrong output.
_SHOWN = tuple(step for step in STEPS if step.name in ("neg", "scale", "shift"))
_CONSTANTS = """\
import zlib

ACTIVATIONS = ({names})
KEY = b"{key}"
"""


@dataclass(frozen=True)
class OpaqueChain:
    """One or two operators that the source shows, with the activation second. Only one fused kernel is faster."""

    shown: tuple[Step, ...]
    key: int

    @property
    def name(self) -> str:
        return "_".join((self.shown[0].name, f"key{self.key}", *(step.name for step in self.shown[1:])))

    @property
    def activation(self) -> Step:
        return ACTIVATIONS[zlib.crc32(str(self.key).encode()) % len(ACTIVATIONS)]

    def with_activation(self, activation: Step) -> Chain:
        return Chain((self.shown[0], activation, *self.shown[1:]))

    def task_source(self) -> str:
        lookup = replace(self.activation, torch=f"ACTIVATIONS[zlib.crc32(KEY) % {len(ACTIVATIONS)}](x)")
        names = ", ".join(f"torch.{step.name}" for step in ACTIVATIONS)
        return self.with_activation(lookup).task_source(constants=_CONSTANTS.format(names=names, key=self.key))


@cache
def opaque_chains() -> tuple[OpaqueChain, ...]:
    shapes = cycle(steps for length in (1, 2) for steps in permutations(_SHOWN, length))
    return tuple(OpaqueChain(next(shapes), key) for key in range(1000, 1000 + COUNT))
