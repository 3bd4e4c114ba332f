"""A run's folder: its config and its metrics. `docs/runs.md` gives the formats."""

import fcntl
import json
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from kernelgym.config.layers import STORED_HEADING
from kernelgym.errors import UserError
from trainers.config import Config
from trainers.run.disk import atomic, clear_partials, write_atomically, writing

FORMAT_VERSION = 1
CONFIG, METRICS, SFT_METRICS = "config.yaml", "metrics.jsonl", "sft-metrics.jsonl"
ABLATION, RESULTS = "ablation.yaml", "results.json"


def dump_config(config: Config) -> str:
    return f"{STORED_HEADING} {FORMAT_VERSION}\n" + yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)


def check_unused(path: Path) -> None:
    """Raise unless a new run can be created at `path` without overwriting anything."""
    if path.exists() and not (path.is_dir() and {entry.name for entry in path.iterdir()} <= _LEFTOVERS):
        advice = "Choose another run.dir" + ", or go on with --resume" * (path / CONFIG).exists()
        raise UserError(f"The run folder {path} already exists, and is never overwritten. {advice}.")
    nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not nearest.is_dir():
        raise UserError(f"Cannot create the run folder {path}: {nearest} is not a folder.")


_LEFTOVERS = {".lock", f".{CONFIG}.partial"}  # what a run leaves if it is killed before it has stored its config


class RunFolder:
    """An open run folder. It holds a lock, so only one process at a time can use it."""

    def __init__(self, config: Config, resumed: bool = False) -> None:
        assert config.run.dir
        self.path = config.folder
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"Cannot create the run folder {self.path}: {error.strerror}.") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another process is using the run folder {self.path}.") from None
        except OSError:  # some cluster file systems have no locks
            pass
        if not resumed:
            check_unused(self.path)
        self._superseded = next(p for n in count(1) if not (p := self.path / "superseded" / str(n)).exists())
        self._rewrite(CONFIG, dump_config(config))

    def close(self) -> None:
        self._lock.close()

    def identity(self) -> str:
        """Return the run's random id, which stays the same when the run is resumed."""
        if not (file := self.path / "id").exists():
            write_atomically(file, uuid.uuid4().hex[:16])
        return file.read_text().strip()

    def log(self, step: int, metrics: Mapping[str, float], file: str = METRICS) -> None:
        with writing(self.path / file), (self.path / file).open("a", encoding="utf-8") as lines:
            lines.write(json.dumps({"step": step, "version": FORMAT_VERSION, **metrics}) + "\n")
            lines.flush()
            if file == METRICS:  # a later checkpoint must not outlive this line
                os.fsync(lines.fileno())

    def rewind_metrics(self, step: int, file: str = METRICS) -> list[dict[str, Any]]:
        """Cut a metrics file back to its complete lines up to `step`, and return those."""
        if not (self.path / file).exists():
            return []
        kept = []
        for line in (self.path / file).read_bytes().splitlines():
            with suppress(ValueError):
                if (record := json.loads(line))["step"] <= step:
                    kept.append(record)
        self._rewrite(file, "".join(json.dumps(record) + "\n" for record in kept))
        return kept

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Move all that came after `step` to `superseded/`, since it will be redone. Returns the metrics that stay."""
        history = self.rewind_metrics(step)
        clear_partials(self.path / "episodes")
        for file in (self.path / "episodes").glob("*-*.jsonl"):
            kind, _, number = file.stem.rpartition("-")
            if kind in ("train", "eval") and number.isdecimal() and int(number) > step:
                self._superseded.mkdir(parents=True, exist_ok=True)
                file.rename(self._superseded / file.name)
        return history

    def _rewrite(self, name: str, text: str) -> None:
        """Replace a file, keeping its old content in `superseded/`."""
        path = self.path / name
        if (before := path.read_bytes() if path.exists() else None) == text.encode():
            return
        if before:
            with atomic(self._superseded / name) as partial:
                partial.write_bytes(before)
        write_atomically(path, text)
