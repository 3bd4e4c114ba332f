"""Choosing a composition's tensor sizes for a CPU or a GPU, from its shapes and without running it."""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from kernelgym.tasks.synth.catalogue import Layout
from kernelgym.tasks.synth.composition import SETTINGS, Composition

Scale = Literal["cpu", "gpu"]

TRIES = 40
# Round figures for an H100. They are separate from `sim`'s, so that calibrating `sim` never changes a seed's tasks.
ELEMENTS_PER_MS = 7e8
MULTIPLY_ADDS_PER_MS = 2e10
TF32_SPEEDUP = 4  # PyTorch's default for convolutions

_BATCHES = sorted(factor << power for factor in (2, 3) for power in range(20))
# Channels and features are multiples of every number of groups and heads.
_SIZES: dict[Scale, dict[str, tuple[int, ...]]] = {
    "cpu": {
        "features": (32, 48, 60, 64, 96, 100, 128, 200, 256, 500, 768),
        "channels": (8, 12, 16, 20, 24, 32),
        "seq_len": (16, 20, 32, 37, 50, 64),
        "length": (50, 64, 100, 127, 256),
        "image": (12, 14, 16, 19, 24, 28, 32),
        "volume": (6, 8, 9, 10, 12),
    },
    "gpu": {
        "features": (512, 768, 1024, 1536, 2048, 4096, 8192),
        "channels": (32, 48, 64, 96, 128, 256),
        "seq_len": (256, 384, 512, 1000, 1024, 2048),
        "length": (4096, 8192, 16000, 32768, 65536),
        "image": (56, 64, 112, 128, 224, 256),
        "volume": (16, 24, 32, 48, 64),
        "num_groups": (4, 8),
        "num_heads": (8, 16),
    },
}
MAX_ATTENTION_FEATURES = 2048
SMALLEST_SHARE = 1 / 4  # of an axis's own length, in another workload


@dataclass(frozen=True)
class Cost:
    """A composition's memory (in elements) and time at batch size 1. All but `weights` grow with the batch."""

    largest: int
    inputs: int
    weights: int
    ms: float

    def suits(self, scale: Scale, batch: int) -> bool:
        """Whether the task is neither too small nor too large for the scale, at this batch size."""
        largest = self.largest * batch
        if scale == "cpu":
            return 2**12 <= largest <= 2**16 and self.weights <= 2**16
        # The estimate counts one pass over memory for each operator, so real times are higher, and the limit is low.
        alive = self.inputs * batch + 3 * largest
        return 1.2 <= self.ms * batch <= 12 and largest <= 2**30 and alive <= 2**32


def choose_constants(composition: Composition, scale: Scale, rng: random.Random) -> dict[str, float] | None:
    """Draw sizes and operator settings that suit the scale. Return None if none are found."""
    sizes = _SIZES[scale]
    spatial = sizes["volume" if composition.layout is Layout.VOLUME else "image"]
    for _ in range(TRIES):
        constants: dict[str, float] = {
            name: rng.choice(sizes.get(name) or sizes.get(name.partition("_")[2], spatial))
            for name in composition.sizes
        }
        constants |= {name: rng.choice(sizes.get(name, values)) for name, values in SETTINGS.items()}
        cost = _cost(composition, constants | {"batch_size": 1})
        if cost and (batches := [batch for batch in _BATCHES if cost.suits(scale, batch)]):
            return constants | {"batch_size": rng.choice(batches)}
    return None


def choose_workloads(
    composition: Composition, constants: Mapping[str, float], count: int, rng: random.Random
) -> list[dict[str, int]] | None:
    """Draw `count` distinct batch sizes and extents, none of them larger than the task's own, which come first.

    Channels and features stay as they are, as a model's do. Return None if there are too few such sizes.
    """
    own = {name: int(constants[name]) for name in ("batch_size", *composition.steps[0].before.extents)}
    found = [own]
    for _ in range(TRIES * count):
        if len(found) == count:
            break
        drawn = {name: max(round(size * SMALLEST_SHARE ** rng.random()), 2) for name, size in own.items()}
        if drawn not in found and _cost(composition, {**constants, **drawn, "batch_size": 1}):
            found.append(drawn)
    return found if len(found) == count else None


def _cost(composition: Composition, constants: Mapping[str, float]) -> Cost | None:
    """Estimate the cost. Return None if an axis shrinks below 2, or attention is unrealistically wide."""

    def count(expressions: Iterable[str]) -> int:
        return math.prod(int(eval(expression, {}, constants)) for expression in expressions)

    largest = inputs = count(composition.steps[0].before.axes)
    weights, ms = 0, 0.0
    for step in composition.steps:
        operator = step.operator
        too_wide = operator.family == "attention" and count([step.before.channels]) > MAX_ATTENTION_FEATURES
        if too_wide or any(count([extent]) < 2 for extent in step.after.extents):
            return None
        before, after, work = count(step.before.axes), count(step.after.axes), count([step.fill(operator.work)])
        # A strided convolution works at each of its outputs, and a transposed one at each of its inputs.
        positions = min(count(step.before.extents), count(step.after.extents))
        largest = max(largest, after, count([step.fill(operator.inner)]))
        inputs += before * len(operator.inputs)
        weights = max(weights, work)
        rate = MULTIPLY_ADDS_PER_MS * (TF32_SPEEDUP if operator.family == "convolution" else 1)
        read = before * (1 + sum("=" not in made for made in operator.inputs))
        ms += max((read + after) / ELEMENTS_PER_MS, work * positions / rate)
    return Cost(largest, inputs, weights, ms)
