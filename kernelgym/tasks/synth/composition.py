"""Turning a sequence of operators into a task's source.

Shapes are kept as expressions of the task's constants, such as `height // pool_size`, so they hold at any size.
"""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from kernelgym.tasks.synth.catalogue import FEATURES, SPATIAL, Layout, Operator

# The constants that an operator may name, with the values that they take at any scale.
SETTINGS: dict[str, tuple[float, ...]] = {
    "kernel_size": (3, 3, 5),
    "stride": (2,),
    "dilation": (2, 3),
    "pool_size": (2, 2, 3),
    "num_groups": (2, 4),
    "num_heads": (2, 4),
    "negative_slope": (0.01, 0.1, 0.2),
    "scale_factor": (0.5, 0.75, 1.5, 2.0),
    "offset": (0.1, 0.25),
    "limit": (0.5, 1.0),
    "blend": (0.25, 0.3, 0.6),
}
_EXTENTS = {
    Layout.ROWS: (),
    Layout.SEQUENCE: ("seq_len",),
    Layout.SIGNAL: ("length",),
    Layout.IMAGE: ("height", "width"),
    Layout.VOLUME: ("depth", "height", "width"),
}
_CHANNEL_PREFIXES = (("num",), ("in", "out"), ("in", "hidden", "out"))  # by how often the channel count changes
MAX_PROJECTIONS = len(_CHANNEL_PREFIXES) - 1

_TASK = '''\
import torch
import torch.nn as nn
{functional}
{constants}


class Model(nn.Module):
    """{summary}"""
{init}
    def forward(self, {inputs}):
{forward}
        return x


def get_inputs():
{made}
    return [{inputs}]


def get_init_inputs():
    return [{arguments}]
'''


@dataclass(frozen=True)
class Shape:
    """A tensor's shape, with each axis as an expression of the task's constants. `extents` are the spatial axes."""

    layout: Layout
    channels: str
    extents: tuple[str, ...]

    @property
    def axes(self) -> tuple[str, ...]:
        if self.layout in SPATIAL:
            return ("batch_size", self.channels, *self.extents)
        return ("batch_size", *self.extents, *([self.channels] if self.layout in FEATURES else []))

    def __str__(self) -> str:
        return ", ".join(self.axes)


@dataclass(frozen=True)
class Step:
    """One operator of a composition, with the shapes of its input and output."""

    operator: Operator
    before: Shape
    after: Shape

    def fill(self, template: str) -> str:
        """Fill in the placeholders, such as `{c}`, that `catalogue.py` describes."""
        shape, spatial = self.before, self.before.layout in SPATIAL
        rank = len(shape.extents) if spatial else 0
        return template.format(
            c=shape.channels,
            out=self.after.channels,
            dim=1 if spatial else -1,
            per_channel=shape.channels + ", 1" * rank,
            n=rank or 1,
            spatial=tuple(range(2, 2 + rank)) if rank > 1 else 2,
            shape=shape,
            positions=", ".join(("batch_size", *shape.extents)) + ("" if shape.extents else ","),
        )

    @cached_property
    def name(self) -> str:
        return self.fill(self.operator.name)

    @property
    def attribute(self) -> str:
        code = self.operator.code
        return self.fill(f"{self.name} = {code}" if code.startswith("nn.") else self.operator.attribute)

    @property
    def lines(self) -> list[str]:
        code = self.operator.code
        *first, last = self.fill(f"self.{self.name}(x)" if code.startswith("nn.") else code).splitlines()
        return [*first, f"x = {last}"]

    @property
    def inputs(self) -> list[str]:
        return [self.fill(made if "=" in made else made + " = torch.randn({shape})") for made in self.operator.inputs]


@dataclass(frozen=True)
class Composition:
    """A sequence of operators and the layout of their first input: a task that has no sizes yet."""

    layout: Layout
    operators: Sequence[Operator]

    @cached_property
    def steps(self) -> list[Step]:
        prefixes = iter(_CHANNEL_PREFIXES[sum(operator.projects for operator in self.operators)])

        def channels(layout: Layout) -> str:
            return f"{next(prefixes)}_{'channels' if layout in SPATIAL else 'features'}"

        steps, shape = [], Shape(self.layout, channels(self.layout), _EXTENTS[self.layout])
        for operator in self.operators:
            layout = operator.to or shape.layout
            extents = () if layout is Layout.ROWS else tuple(map(operator.extent.format, shape.extents))
            after = Shape(layout, channels(layout) if operator.projects else shape.channels, extents)
            steps.append(Step(operator, shape, after))
            shape = after
        return steps

    @property
    def name(self) -> str:
        return "_".join(step.name for step in self.steps)

    @property
    def sizes(self) -> list[str]:
        """The names of the constants that shapes are made from."""
        return list(dict.fromkeys((*self.steps[0].before.axes, *(step.after.channels for step in self.steps))))

    def source(self, constants: Mapping[str, float]) -> str:
        """Write the task's source, with these values for its constants."""
        forward = [line for step in self.steps for line in step.lines]
        made = [f"x = torch.randn({self.steps[0].before})", *(line for step in self.steps for line in step.inputs)]
        attributes = [step.attribute for step in self.steps if step.attribute]
        attributes += [f"{name} = {name}" for name in _used_names(constants, forward)]
        arguments = ", ".join(_used_names(constants, attributes))
        body = _block(["super().__init__()", *(f"self.{line}" for line in attributes)], 8)
        summary = f"Applies {', then '.join(step.name for step in self.steps)} to x of shape ({self.steps[0].before})."
        return _TASK.format(
            functional="import torch.nn.functional as F\n" if any("F." in line for line in forward) else "",
            constants="\n".join(f"{name} = {constants[name]}" for name in _used_names(constants, attributes + made)),
            summary=textwrap.fill(summary, 108, subsequent_indent="    "),
            init=f"\n    def __init__(self, {arguments}):\n{body}\n" if attributes else "",
            inputs=", ".join(line.partition(" = ")[0] for line in made),
            forward=_block(forward, 8),
            made=_block(made, 4),
            arguments=arguments,
        )


def _used_names(names: Iterable[str], lines: list[str]) -> list[str]:
    """Return those of `names` that the lines use, other than as the keyword of an argument."""
    words = set(re.findall(r"\w+\b(?!=)", "\n".join(lines)))
    return [name for name in names if name in words]


def _block(lines: list[str], indent: int) -> str:
    return textwrap.indent("\n".join(lines), " " * indent)
