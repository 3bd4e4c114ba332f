"""A run's checkpoints. `checkpoints/step-N` holds a model for `from_pretrained`, and the state for resuming."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from kernelgym.errors import UserError
from trainers.run.damage import check_whole
from trainers.run.disk import atomic, clear_partials, discard

COLD_START = "cold-start"  # in the run folder, until `step-0` is saved
COMPLETE = "whole"  # marks one of the checkpoints in there, which `Trainer` does not write atomically
OPTIMISER = "optimizer"
PROGRESS = "progress.json"
WITH_OPTIMISER = 2  # the newest checkpoints that keep its state, which is twice the size of the weights


def cold_start_saves(folder: Path) -> list[Path]:
    """Return `Trainer`'s checkpoints that were completely written, the newest first."""
    return sorted((mark.parent for mark in folder.glob(f"checkpoint-*/{COMPLETE}")), key=_step_of, reverse=True)


def last_complete_step(folder: Path) -> int:
    return max(map(_step_of, cold_start_saves(folder)), default=0)


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


class TaskSamplerState(BaseModel):
    """What the task sampler needs in order to go on where it stopped."""

    position: int = 0  # in the endless order of tasks
    pass_rates: dict[str, float] = {}
    tried: list[str] = []
    unusable: list[str] = []


class Progress(BaseModel, populate_by_name=True):
    """A checkpoint's `progress.json`: the state of the RL loop after one step."""

    version: Literal[1] = 1
    step: int = 0
    task_sampler: TaskSamplerState = Field(TaskSamplerState(), alias="feed")  # its name in the stored format
    metrics: dict[str, float] = {}  # the step's line so far, in case the run ends before it is logged


class Checkpoints:
    """The checkpoints of one run. With `keep`, only that many of the newest are kept, besides `step-0`."""

    def __init__(self, run: Path, keep: int | None = None) -> None:
        self._folder, self._keep = run.absolute() / "checkpoints", keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def last_step(self) -> int:
        return max(self.steps(), default=0)

    def check(self, step: int) -> None:
        """Raise `UserError` if a checkpoint has a damaged file."""
        check_whole(self.path(step), [self.path(older) for older in reversed(self.steps()) if older < step])

    def latest(self, tasks_per_step: int) -> Progress:
        """Return the progress of the newest checkpoint. It is inferred from the step if the file is missing."""
        step = self.last_step()
        if not (file := self.path(step) / PROGRESS).exists():
            return Progress(step=step, task_sampler=TaskSamplerState(position=step * tasks_per_step))
        try:
            return Progress.model_validate_json(file.read_bytes())
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(f"{file} is damaged, or from a later release: {problem['loc']} {problem['msg']}") from None

    @contextmanager
    def new(self, progress: Progress) -> Iterator[Path]:
        """Yield a folder to write a checkpoint in. Older ones are pruned only once it is complete.

        `step-0` is never pruned, since adapters and the KL term depend on it.
        """
        clear_partials(self._folder)
        with atomic(self.path(progress.step)) as folder:
            folder.mkdir()
            yield folder
            (folder / PROGRESS).write_text(progress.model_dump_json(by_alias=True), encoding="utf-8")
        steps = [step for step in self.steps() if step]
        for step in steps[: -self._keep] if self._keep else ():
            discard(self.path(step))
        for step in steps[:-WITH_OPTIMISER]:
            discard(self.path(step) / OPTIMISER)
