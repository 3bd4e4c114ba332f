"""The commands that the referee sends to a runner, and how they are serialised."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from types import FunctionType, ModuleType
from typing import Any

import torch

from kernelgym.backends.base import Mode
from kernelgym.devices.arena import TensorSpec, space_for
from kernelgym.runner.layout import Layout, stored
from kernelgym.runner.task_module import TaskModule, TaskSource, source_of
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
    forward_only: bool = False  # leave out the backward pass, if there is one


@dataclass(frozen=True)
class NextWorkload:
    """A command to drop the model, and to go on with new limits. The solution's module and its kernels stay."""

    mode: Mode


@dataclass(frozen=True)
class RunScript:
    """A command to run a scratch script, which may import the task and the solution."""

    script: str
    task: str  # as a prompt shows it
    advice: str  # how to get small inputs, if the task is too large for the simulator


Command = DryRun | LoadModel | TracedCall | TimedCall | NextWorkload | RunScript


@dataclass(frozen=True)
class PackedCommand:
    """A pickled command without its tensors, which travel in the arena."""

    kind: type[Command]
    pickled: bytes
    specs: tuple[TensorSpec, ...]  # of each tensor's stored values
    layouts: tuple[Layout, ...]
    definitions: TaskSource | None  # of the task's classes and functions, if the command holds any

    def unpack(self, tensors: Sequence[torch.Tensor], solution: ModuleType | None = None) -> Command:
        """Rebuild the command. Where `solution` has its own copy of a task's class, objects get that class."""
        task = _load(self.definitions) if self.definitions else None
        command: Command = _Unpickler(io.BytesIO(self.pickled), tensors, task, solution).load()
        return command


def pack(command: Command) -> tuple[PackedCommand, list[torch.Tensor]]:
    """Return the packed command, and the values to write to the arena."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(command)
    values = list(map(stored, pickler.tensors))
    specs, layouts = tuple(map(TensorSpec.of, values)), tuple(map(Layout.of, pickler.tensors))
    definitions = pickler.source.only(pickler.names) if pickler.source else None
    return PackedCommand(type(command), stream.getvalue(), specs, layouts, definitions), values


def space_to_send(value: object) -> int:
    """The bytes of an arena that a command needs for the tensors in `value`."""
    pickler = _Pickler(io.BytesIO())
    pickler.dump(value)
    return space_for(list(map(stored, pickler.tensors)))


class _Pickler(pickle.Pickler):
    """A pickler that writes a tensor as its number, and a task's class or function as its name."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.tensors: list[torch.Tensor] = []
        self.source: TaskSource | None = None
        self.names: set[str] = set()
        self._places: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, torch.Tensor):
            if self._places.setdefault(id(value), len(self.tensors)) == len(self.tensors):
                self.tensors.append(value)
            return self._places[id(value)]
        if not (isinstance(value, type | FunctionType) and (source := source_of(value.__module__))):
            return None
        if "<" in value.__qualname__:
            raise pickle.PicklingError(f"{value.__qualname__} has no name at the task's top level")
        self.source = source
        self.names.add(value.__qualname__.partition(".")[0])
        return value.__qualname__


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, stream: io.BytesIO, tensors: Sequence[torch.Tensor], task: ModuleType | None, solution: ModuleType | None
    ) -> None:
        super().__init__(stream)
        self._tensors, self._task, self._solution = tensors, task, solution

    def persistent_load(self, place: int | str) -> object:
        if isinstance(place, int):
            return self._tensors[place]
        path = place.split(".")
        original, own = reduce(getattr, path, self._task), reduce(_member, path, self._solution)
        # With its own copy, a solution's `mode is Mode.FAST` and `isinstance(config, Config)` hold as in the task.
        is_own = self._solution and isinstance(own, type) and own.__module__ == self._solution.__name__
        is_copy = is_own and all(hasattr(own, name) for name in vars(original) if not name.startswith("_"))
        return own if is_copy else original


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


@lru_cache(maxsize=8)
def _load(definitions: TaskSource) -> ModuleType:
    (task := TaskModule(definitions)).execute()
    return task.module
