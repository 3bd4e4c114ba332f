"""The commands that the referee sends to a runner, and how they are serialised."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgym.devices.arena import TensorSpec
from kernelgym.runner.weights import Weight
from kernelgym.runner.workload import Workload


@dataclass(frozen=True)
class DryRun:
    """A command to call the class `entry` on meta tensors, which compiles every kernel that it launches."""

    entry: str
    workload: Workload
    inputs: list[Any]
    shrunk: bool  # the sizes are not those that the solution was written for, so no failure is certain


@dataclass(frozen=True)
class LoadModel:
    """A command to import the source, build the class `entry`, and give it the reference's weights."""

    entry: str
    workload: Workload
    weights: list[Weight]
    seed: int
    guess: bool  # also pair weights whose names differ
    compiled: bool  # wrap the model in `torch.compile`


@dataclass(frozen=True)
class TracedCall:
    """A command to call the model once, and to record every operator and launch."""

    inputs: list[Any]
    seed: int
    knock_out: bool = False  # skip the solution's kernels


@dataclass(frozen=True)
class TimedCall:
    """A command to call the model once, on the device's clock or under the profiler."""

    inputs: list[Any]
    seed: int
    knock_out: bool = False
    profile: bool = False
    core: int | None = None  # the CPU core to run on
    warm_calls: int = 0  # untimed calls that come first, on the previous call's inputs


Command = DryRun | LoadModel | TracedCall | TimedCall


@dataclass(frozen=True)
class PackedCommand:
    """A pickled command without its tensors, which travel in the arena."""

    kind: type[Command]
    pickled: bytes
    specs: tuple[TensorSpec, ...]
    strides: tuple[tuple[int, ...], ...]

    def unpack(self, tensors: Sequence[torch.Tensor]) -> Command:
        command: Command = _Unpickler(io.BytesIO(self.pickled), tensors).load()
        return command


def pack(command: Command) -> tuple[PackedCommand, list[torch.Tensor]]:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(command)
    tensors = [tensor for _, tensor in pickler.places.values()]
    # These keep a transposed or channels-last layout, without any gaps or overlaps.
    strides = tuple(torch.empty_like(tensor, device="meta").stride() for tensor in tensors)
    return PackedCommand(type(command), stream.getvalue(), tuple(map(TensorSpec.of, tensors)), strides), tensors


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.places: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        return self.places.setdefault(id(value), (len(self.places), value))[0]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(stream)
        self._tensors = tensors

    def persistent_load(self, place: int) -> torch.Tensor:
        return self._tensors[place]
