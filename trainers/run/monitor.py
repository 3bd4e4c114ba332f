"""Reporting a run's progress."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from kernelgym.errors import UserError
from trainers.config import Config
from trainers.run.folder import SFT_METRICS, RunFolder

LINES_WITHOUT_TERMINAL = 20
LogStep = Callable[[int, dict[str, float]], None]


class Monitor:
    """Sends metrics and messages to the run folder, to the terminal, and to W&B if the config asks for that."""

    def __init__(self, config: Config, folder: RunFolder, history: list[dict[str, Any]]) -> None:
        self.console = Console(highlight=False, markup=False, soft_wrap=True)
        self.history = history
        self._config, self.folder = config, folder
        self._wandb = _start_wandb(config, folder) if config.run.wandb_project else None

    def say(self, text: str) -> None:
        self.console.print(text)

    def has_logged(self, step: int) -> bool:
        return bool(self.history) and self.history[-1]["step"] >= step

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.history.append({"step": step, **metrics})
        self.folder.log(step, metrics)
        if self._wandb:
            self._wandb.log(metrics, step=step, commit=True)

    @contextmanager
    def cold_start_log(self) -> Iterator[LogStep]:
        """Yield a function that logs a cold-start step. In W&B this is a separate run, since steps cannot restart."""
        with _start_wandb(self._config, self.folder, "-sft") if self._wandb else nullcontext() as run:

            def log(step: int, metrics: dict[str, float]) -> None:
                self.folder.log(step, metrics, SFT_METRICS)
                if run:
                    run.log(metrics, step=step, commit=True)

            yield log

    @contextmanager
    def progress(self, title: str, total: int) -> Iterator[Callable[[int, str], None]]:
        """Yield a function that shows progress: as a bar on a terminal, and otherwise as an occasional line."""
        note = TextColumn("{task.fields[note]}", markup=False)
        columns = title, BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True), note
        with Progress(*columns, console=self.console, disable=not self.console.is_terminal) as bar:
            job = bar.add_task(title, total=total, note="")

            def advance(done: int, text: str) -> None:
                bar.update(job, completed=done, note=text)
                if bar.disable and (done % -(-total // LINES_WITHOUT_TERMINAL) == 0 or done == total):
                    self.console.print(f"{title} {done}/{total}  {text}")

            yield advance

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(failure is not None))


def _start_wandb(config: Config, folder: RunFolder, suffix: str = "") -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    import wandb

    # System statistics and machine information can query a cloud's metadata address.
    settings = wandb.Settings(x_disable_stats=True, x_disable_machine_info=True, x_disable_meta=True, console="off")
    try:
        return wandb.init(
            project=config.run.wandb_project,
            name=folder.path.name + suffix,
            id=folder.identity() + suffix,
            group=os.environ.get("WANDB_RUN_GROUP") or f"{folder.path.name}-{folder.identity()[:6]}",
            reinit="create_new",
            resume="allow",
            allow_val_change=True,
            dir=folder.path,
            config=config.model_dump(mode="json"),
            settings=settings,
        )
    except wandb.Error as error:
        raise UserError(f"run.wandb_project is set, but W&B did not start: {error}") from None
