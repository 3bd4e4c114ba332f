"""The messages between the referee and a runner.

The referee's are pickled. A runner's are JSON, bounded and validated, and are never unpickled.
"""

import struct
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from kernelgym.backends.base import Mode
from kernelgym.devices.arena import Arena, TensorSpec
from kernelgym.devices.base import Device
from kernelgym.errors import SolutionError
from rewards.evidence import Binary, Trace
from rewards.verdict import Status

HEADER = struct.Struct("!Q")
CAP = struct.Struct("!dQ")  # a supervisor's first message
PAUSE, RESUME = b"p", b"r"  # its later ones
MAX_REPLY_BYTES = 16 * 2**20
Milliseconds = Annotated[float, Field(ge=0, le=1e9)]
MAX_PRECOMPILED, MAX_NAME_CHARS = 64, 400  # these go on to the next runner
Name = Annotated[str, Field(max_length=MAX_NAME_CHARS, pattern="^[ -~]*$")]


@dataclass(frozen=True)
class RunnerSpec:
    """The settings that a runner needs in order to start, before there is a solution."""

    device: Device
    sandbox: bool


@dataclass(frozen=True)
class RefereeSpec:
    """The settings that a referee's process needs in order to start."""

    sandbox: bool


class Cap(NamedTuple):
    """The bytes of host memory that a process may hold, and those of the arena that it shares."""

    memory_bytes: float
    arena_bytes: int = 0


@dataclass(frozen=True)
class Setup:
    """The settings that a runner gets along with its solution."""

    spec: RunnerSpec
    mode: Mode
    arena: tuple[type[Arena], int] | None
    memory_bytes: int
    checks_bounds: bool
    tf32: bool
    spare: bool  # whether the next runner starts meanwhile
    library_kernels: bool = False  # whether a kernel from an installed library counts as the solution's own


class ExitStatus(NamedTuple):
    """A supervisor's report of how its runner ended."""

    description: str
    exit_code: int | None  # None if it was ended for passing a cap


class Failure(BaseModel):
    """An error in a runner, with the status that it would give the solution."""

    status: Literal["compile_error", "runtime_error", "unverified"]
    message: str
    line: int | None = None
    out_of_memory: bool = False  # on the device
    from_cuda: bool = False
    blames_meta: bool = False  # the error may happen only on meta tensors


class Reply(BaseModel):
    """A runner's message. The kind `done` answers a command, and `building` and `built` switch between time limits."""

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
    precompiled: dict[Name, Name] = Field({}, max_length=MAX_PRECOMPILED)
    guessed_values: bool = False  # a dry run asked for values
    dry_run_error: Failure | None = None  # an error that stopped a dry run, and might not stop a real one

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
        counts += [*trace.sizes, trace.peak_bytes]
        if not all(0 <= b < len(trace.sizes) for b in buffers) or not all(0 <= n < 2**80 for n in counts):
            raise ValueError("a number in the trace is out of range")
        return self


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_CHARS and text.isascii() and text.isprintable()


def parse_reply(payload: bytes) -> Reply:
    try:
        return Reply.model_validate_json(payload)
    except ValidationError:
        raise SolutionError(Status.RUNTIME_ERROR, "The process sent the grader a malformed message.") from None


def frame(payload: bytes) -> bytes:
    return HEADER.pack(len(payload)) + payload
