"""The `Task` record."""

import hashlib
import os
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path

from kernelgym.files import normalise_text, read_text


@dataclass(frozen=True)
class Task:
    """A PyTorch module to speed up, as source code in KernelBench's format.

    The source defines the class that `entry_point` names, `get_inputs` and `get_init_inputs`.
    """

    name: str
    source: str
    _: KW_ONLY
    entry_point: str = "Model"
    prompt: tuple[tuple[str, str], ...] = ()  # a data set's own first messages, each a role and its text
    level: int | None = None
    id: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", normalise_text(self.source))

    @cached_property
    def hash(self) -> str:
        """The task's identity: a hash of the source and the entry point, the only fields that affect a verdict."""
        entry = "" if self.entry_point == "Model" else f"\0{self.entry_point}"
        return hashlib.sha256((self.source + entry).encode()).hexdigest()[:16]

    @property
    def solution_class(self) -> str:
        return f"{self.entry_point}New"

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> "Task":
        return Task(Path(path).stem, read_text(Path(path), "task"))
