"""Writing tasks to a folder or a JSON Lines file that `load_tasks` can read."""

import json
from collections.abc import Iterable
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.tasks.task import Task


def check_new(path: Path) -> None:
    """Raise unless `path` is a new `.jsonl` file, or a new or empty folder."""
    if path.suffix.lower() in (".py", ".json", ".parquet"):
        raise UserError(f"Tasks are written to a folder or a .jsonl file, not to {path}.")
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists, and is never overwritten.")


def write_tasks(tasks: Iterable[Task], path: Path) -> None:
    """Write each task as soon as it arrives, so that an interruption loses none."""
    try:
        if path.suffix.lower() != ".jsonl":
            path.mkdir(parents=True, exist_ok=True)
            for task in tasks:
                (path / f"{task.name}.py").write_text(task.source, encoding="utf-8")
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as lines:
            for task in tasks:
                print(json.dumps({"name": task.name, "code": task.source}), file=lines, flush=True)
    except OSError as error:
        raise UserError(f"Cannot write tasks to {path}: {error.strerror}.") from None
