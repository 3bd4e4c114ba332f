"""A captured model's folder: its tasks, `capture.json`, and the proved kernels. `docs/models.md` gives the format."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kernelgym.errors import UserError
from kernelgym.files import normalise_text, read_text
from kernelgym.tasks.paths import MANIFEST
from kernelgym.tasks.task import Task
from rewards.verdict import TimingSource

KERNELS = "kernels"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Definition(_Record):
    """A function or a constant at the top level of a Python module, and a hash of its text."""

    module: str
    name: str
    digest: str


class Part(_Record):
    """A module or a function of the model that became a task."""

    name: str = Field(pattern=r"^\w+$")
    task_hash: str
    share: float  # of the model's time
    calls: int  # in one pass
    owners: dict[str, int]  # the fingerprints of the modules that it is, or that call it, and how many have each
    function: Definition | None
    uses: list[Definition]  # all that the task has copied, other than methods
    definition: str  # the parameters of a `forward` that takes the original's arguments
    call: str  # the arguments with which that passes them on
    signature: dict[str, Any]  # the fields of a `deploy.runtime.signature.Signature`

    @property
    def digest(self) -> str:
        """A hash of all that a kernel's proof depends on."""
        return digest_of(json.dumps([self.task_hash, self.signature], sort_keys=True))


class Capture(_Record):
    """`capture.json`: how a model was run, and its parts."""

    version: Literal[1] = 1
    model: str
    grader: dict[str, Any]  # the settings that it was captured under
    sizes: list[dict[str, int]]  # the model's, in each run
    timing_source: TimingSource
    device: str
    parts: list[Part]
    skipped: dict[str, str]  # the reason for each

    def overrides(self, given: Sequence[str] = ()) -> list[str]:
        """The settings that it was captured under, as config overrides, without those that are `given`."""
        keys = {override.partition("=")[0] for override in given}
        settings = {f"shapes.{axis}": sizes for axis, sizes in self.grader["shapes"].items()} | self.grader
        wanted = (key for key in settings if key != "shapes" and f"grader.{key}" not in keys)
        return [f"grader.{key}={json.dumps(settings[key])}" for key in wanted]


class Proof(_Record):
    """`kernels/NAME.json`: what `kernels/NAME.py` was verified for."""

    version: Literal[1] = 1
    text: str  # a hash of the kernel's file
    part: str  # its part's digest
    backend: str
    device: str
    gpu: str
    backward: bool
    speedup: float
    timing_source: TimingSource
    # Either of these keeps it out of models. Each is cleared only by the command that sets it.
    dropped: str | None = None  # why `kernelgym verify` did
    withdrawn: bool = False  # `kernelgym optimize` failed to prove it again


Record = TypeVar("Record", bound=_Record)


def digest_of(text: str) -> str:
    return hashlib.sha256(normalise_text(text).rstrip().encode()).hexdigest()[:32]


def read_capture(folder: Path) -> Capture:
    if not (folder / MANIFEST).is_file():
        raise UserError(f"{folder} has no {MANIFEST}. Give a folder from `kernelgym capture`.")
    return _read(Capture, folder / MANIFEST)


def read_task(folder: Path, part: Part) -> Task:
    if (task := Task.from_file(file := folder / f"{part.name}.py")).hash != part.task_hash:
        raise UserError(f"{file} has changed since it was captured. Capture again, or copy it out to use it as a task.")
    return task


def kernel_file(folder: Path, part: Part) -> Path:
    return folder / KERNELS / f"{part.name}.py"


def read_kernel(folder: Path, part: Part) -> tuple[str, Proof] | None:
    """Return a part's kernel and its proof, or None if it has no kernel. Raise unless the proof is of this text."""
    if not (file := kernel_file(folder, part)).exists():
        return None
    remedy = f"`kernelgym optimize {folder} --rounds 0` verifies it"
    if not file.with_suffix(".json").exists():
        raise UserError(f"{file} has not been verified. {remedy}.")
    text, proof = read_text(file, "kernel"), _read(Proof, file.with_suffix(".json"))
    if digest_of(text) != proof.text:
        raise UserError(f"{file} has changed since it was verified. {remedy} again.")
    if proof.part != part.digest:
        raise UserError(f"{file} was verified for another task than {folder / MANIFEST} describes. {remedy} again.")
    return text, proof


def as_json(record: BaseModel) -> str:
    return json.dumps(record.model_dump(), indent=1) + "\n"


def _read(kind: type[Record], path: Path) -> Record:
    try:
        return kind.model_validate(json.loads(read_text(path, "file")))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise UserError(f"{path}, {place}: {problem['msg']}. Is it from a later release?") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
