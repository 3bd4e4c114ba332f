"""Finds the dimensions of a group's tensors that vary, and the workloads that they take."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from kernelgym.capture.selection import Use
from kernelgym.deploy.runtime.signature import Size

Series = tuple[int, ...]  # one dimension's length in each use


@dataclass(frozen=True)
class Axes:
    """The axes of one task. Dimensions that are equal in every use are one axis."""

    uses: Sequence[Use]
    names: dict[Series, str]

    @staticmethod
    def of(uses: Sequence[Use]) -> "Axes":
        known = {tuple(use.run.sizes[name] for use in uses): name for name in uses[0].run.sizes}
        if {"batch", "seq_len"} <= uses[0].run.sizes.keys():
            known.setdefault(tuple(use.run.sizes["batch"] * use.run.sizes["seq_len"] for use in uses), "tokens")
        names: dict[Series, str] = {}
        for name in uses[0].arguments.inputs:
            for series in zip(*(use.arguments.inputs[name].shape for use in uses), strict=True):
                if len(set(series)) > 1:
                    names.setdefault(series, known.get(series, f"length_{len(names)}"))
        return Axes(uses, names)

    def input_shape(self, name: str) -> list[Size]:
        dimensions = zip(*(use.arguments.inputs[name].shape for use in self.uses), strict=True)
        return [self.names.get(series, series[0]) for series in dimensions]

    def output_shape(self, place: int) -> list[list[Size]] | None:
        """Each dimension as a number times up to two axes, or None if one is not that."""
        dimensions = zip(*(use.arguments.outputs[place].shape for use in self.uses), strict=True)
        products = [self._as_product(series) for series in dimensions]
        return [factors for factors in products if factors] if all(products) else None

    def workloads(self) -> list[tuple[dict[str, int], float]]:
        """Each set of sizes, the smallest first, with its share of the task's time."""
        weights = defaultdict[tuple[int, ...], float](float)
        for at, use in enumerate(self.uses):
            weights[tuple(series[at] for series in self.names)] += use.call.ms / use.run.ms
        ordered, total = sorted(weights, key=math.prod), sum(weights.values())
        return [(dict(zip(self.names.values(), sizes, strict=True)), weights[sizes] / total) for sizes in ordered]

    def between(self) -> dict[str, int]:
        """Odd sizes inside each axis's range, at which a kernel that needs whole tiles fails."""
        return {name: min((min(series) + max(series)) // 2 | 1, max(series)) for series, name in self.names.items()}

    def _as_product(self, series: Series) -> list[Size] | None:
        for axes in (some for count in range(3) for some in combinations_with_replacement(self.names, count)):
            lengths = [math.prod(axis[at] for axis in axes) for at in range(len(series))]
            factor = series[0] // max(lengths[0], 1)
            if all(length * factor == wanted for length, wanted in zip(lengths, series, strict=True)):
                return [*[factor] * (factor != 1 or not axes), *(self.names[axis] for axis in axes)]
        return None
