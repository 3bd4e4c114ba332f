"""Messages. The referee's are pickled; a runner's are JSON, bounded and validated, and never unpickled."""

import io
import pickle
import signal
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kernelgym.backends.base import Mode
from kernelgym.devices.arena import Arena, TensorSpec
from kernelgym.devices.base import Device
from kernelgym.errors import SolutionError
from rewards.evidence import Binary, Trace
from rewards.verdict import Status

HEADER = struct.Struct("!Q")
CAP = struct.Struct("!dQ")  # to a supervisor: the bytes that a solution may hold, and those of its arena
MAX_REPLY_BYTES = 16 * 2**20
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
MAX_REHEARSED, MAX_NAME_CHARS = 64, 400  # these go on to the next runner
Name = Annotated[str, Field(max_length=MAX_NAME_CHARS, pattern="^[ -~]*$")]
# A resized task's top-level sizes, as they were and as they are. A solution's own copies of them must follow.
Constants = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class RunnerSpec:
    """What a runner can get ready for before there is a solution."""

    device: Device
    native: bool  # it may open the GPU
    sandbox: bool


@dataclass(frozen=True)
class Setup:
    """What a runner is told when its solution has come."""

    berth: RunnerSpec
    mode: Mode
    arena: tuple[type[Arena], int] | None
    memory_bytes: int
    checks_bounds: bool
    tf32: bool
    dtype: torch.dtype | None
    spare: bool  # whether the next runner starts meanwhile


class Failure(BaseModel):
    status: Literal["compile_error", "runtime_error", "unverified"]
    message: str
    line: int | None = None
    out_of_memory: bool = False  # on the device


class Reply(BaseModel):
    """`building` and `built` tell the referee which time limit runs; `done` answers its command."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    kind: Literal["done", "building", "built"] = "done"
    failure: Failure | None = None
    outputs: tuple[TensorSpec, ...] = ()
    orders: tuple[tuple[int, ...], ...] = ()  # in which the outputs' dimensions lie in the arena
    trace: Trace = Trace()
    launches: tuple[str, ...] = ()
    binary: Binary = Binary()
    late_ops: int = 0
    ms: Milliseconds = 0.0
    profile: tuple[tuple[str, Milliseconds], ...] = ()
    guessed_weights: bool = False
    rehearsed: dict[Name, Name] = Field({}, max_length=MAX_REHEARSED)
    guessed_values: bool = False  # a dry run asked for values
    obstacle: Failure | None = None  # what stopped a dry run, and might not stop a real one

    @model_validator(mode="after")
    def _orders_are_sound(self) -> Self:
        if self.orders and list(map(sorted, self.orders)) != [list(range(len(spec.shape))) for spec in self.outputs]:
            raise ValueError("an order does not fit its output")
        return self

    @model_validator(mode="after")
    def _trace_is_sound(self) -> Self:
        trace = self.trace
        buffers = [*trace.inputs, *trace.outputs, *(b for op in trace.ops for b in op.reads + op.writes)]
        counts = [n for op in trace.ops for n in (op.bytes, op.cache_bytes, op.flops, op.tensor_flops)]
        counts += [n for op in trace.ops for n in (op.extra_bytes, op.extra_flops)]
        counts += [n for op in trace.ops if op.launch for n in vars(op.launch).values() if isinstance(n, int)]
        counts += [n for kernel in self.binary.kernels for n in vars(kernel).values() if isinstance(n, int)]
        if not all(0 <= b < len(trace.sizes) for b in buffers) or not all(
            0 <= n < 2**80 for n in (*counts, *trace.sizes)
        ):
            raise ValueError("a number in the trace is out of range")
        return self


def ending(code: int) -> str:
    """A supervisor's words for an exit code."""
    return f"exited with code {code}" if code >= 0 else f"crashed ({signal.strsignal(-code)})"


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_CHARS and text.isascii() and text.isprintable()


def is_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(type(item) is int for item in value))


def parse_reply(payload: bytes) -> Reply:
    try:
        return Reply.model_validate_json(payload)
    except ValidationError:
        raise SolutionError(Status.RUNTIME_ERROR, "The process sent the grader a malformed message.") from None


def frame(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload


@dataclass(frozen=True)
class Command:
    """A method of the runner's session. The tensors among its arguments travel in the arena."""

    method: str
    arguments: bytes
    specs: tuple[TensorSpec, ...]
    strides: tuple[tuple[int, ...], ...]

    @staticmethod
    def pack(method: str, arguments: dict[str, Any]) -> "tuple[Command, list[torch.Tensor]]":
        pickler = _Pickler(stream := io.BytesIO())
        pickler.dump(arguments)
        tensors = [tensor for _, tensor in pickler.places.values()]
        # These keep a transposed or channels-last layout, without any gaps or overlaps.
        strides = tuple(torch.empty_like(tensor, device="meta").stride() for tensor in tensors)
        return Command(method, stream.getvalue(), tuple(map(TensorSpec.of, tensors)), strides), tensors

    def unpack(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        arguments: dict[str, Any] = _Unpickler(io.BytesIO(self.arguments), tensors).load()
        return arguments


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
