"""The messages between a worker and a referee's process.

The worker's are pickled. A referee runs a task's code, so its messages are JSON, and are validated.
"""

import os
import socket
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter

from kernelgym.config import GraderConfig
from kernelgym.devices.base import Device
from kernelgym.devices.gpus import Gpu
from kernelgym.grader.referee import Answer
from kernelgym.runner.wire import HEADER
from rewards.evidence import Evidence

MAX_MESSAGE_BYTES = 2**28


@dataclass(frozen=True)
class Start:
    """The worker's first message. The fork server has seen none of this, and so neither has any runner."""

    config: GraderConfig
    seed: int
    device: Device
    threads: int
    environment: dict[str, str]  # added to the fork server's in a sandbox, and in place of it otherwise
    folder: str  # the caller's working folder
    import_path: list[str]


class _Message(BaseModel):
    model_config = ConfigDict(
        extra="forbid", ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )


class Running(_Message):
    """The task's own code has started the part that `what` names. None means that it has returned."""

    kind: Literal["running"] = "running"
    what: Annotated[str, Field(max_length=400)] | None


def _inside_the_cache(name: bytes) -> bytes:
    if len(parts := name.split(b"/")) != 2 or b"\0" in name or {b"", b".", b".."}.intersection(parts):
        raise ValueError(f"{os.fsdecode(name)!r} is not a file of a build cache")
    return name


class Borrow(_Message):
    """A request for a new runner. The reply is its number, with the descriptors of its channel and its supervisor."""

    kind: Literal["borrow"] = "borrow"
    simulated: Gpu | None  # the GPU that it simulates, or None for a runner on the worker's device
    source: bytes
    artefacts: list[tuple[Annotated[bytes, AfterValidator(_inside_the_cache)], bytes]]
    is_task: bool
    arena_bytes: NonNegativeInt


class GiveBack(_Message):
    """A runner has ended. The reply is its build cache if `collect` is set, and None otherwise."""

    kind: Literal["give_back"] = "give_back"
    number: int
    collect: bool


class WaitForSpares(_Message):
    """A request that is answered once the spare runners are asleep."""

    kind: Literal["wait"] = "wait"


class ApplyRules(_Message):
    """A request to run the user's own hacking rules. The reply is their flags."""

    kind: Literal["rules"]  # it has no default, because defaults are left out of this message to keep it small
    evidence: Evidence


class Done(_Message):
    """The end of a call, or of the process's start."""

    kind: Literal["done"] = "done"
    answer: Answer


Message = Running | Borrow | GiveBack | WaitForSpares | ApplyRules | Done
MESSAGES: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


def read_frame(channel: socket.socket, most: float = MAX_MESSAGE_BYTES) -> bytes:
    """Read one message and no more, since descriptors may follow it. Raise `EOFError` if the other side has gone."""
    (size,) = HEADER.unpack(_read(channel, HEADER.size))
    if size > most:
        raise ValueError(f"a message has {size} bytes")
    return _read(channel, size)


def _read(channel: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (chunk := channel.recv(min(size - len(data), 2**20))):
            raise EOFError
        data += chunk
    return bytes(data)
