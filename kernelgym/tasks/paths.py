"""Tasks in a file, a folder, a KernelBench checkout or a collection of problems."""

import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.tasks.problems.loading import DEFINITION, Problem, load, problem_at
from kernelgym.tasks.reporting import read_valid
from kernelgym.tasks.rows import from_rows
from kernelgym.tasks.tables import READERS
from kernelgym.tasks.task import Task
from kernelgym.text import printable

log = logging.getLogger(__name__)
MANIFEST = "capture.json"  # in a folder from `kernelgym capture`


def from_path(path: Path) -> list[Task]:
    """Load the tasks in a Python file, a table file, a problem or a folder."""
    if problem := problem_at(path / DEFINITION if (path / DEFINITION).exists() else path):
        return [load(problem)]
    if path.is_dir() and (problems := _problems_below(path)):
        return read_valid(((p.name, p) for p in problems), load, str(path), "problem")
    files = _files_below(path) if path.is_dir() else [path]
    suffix = files[0].suffix.lower()
    if suffix in READERS:
        return from_rows(chain.from_iterable(map(READERS[suffix], files)), str(path))
    if suffix in (".csv", ".tsv"):  # or the table would be read as one task's Python source
        raise UserError(f"Cannot read tasks from the table {path}. Save it as JSON Lines or Parquet.")
    if not path.is_dir():
        return [_from_file(path)]
    return read_valid(((str(file.relative_to(path)), file) for file in files), _from_file, str(path), "file")


def _from_file(path: Path) -> Task:
    """Load one Python file. A path in KernelBench's layout, `levelN/ID_Name.py`, also sets the level and the id."""
    task = replace(Task.from_file(path), name=printable(path.stem))
    if level := re.fullmatch(r"level(\d+)", path.parent.resolve().name):
        number = re.match(r"(\d+)_", path.name)
        return replace(task, level=int(level[1]), id=str(int(number[1])) if number else None)
    return task


def _problems_below(folder: Path) -> list[Problem]:
    """List a folder's problems. Most of a FlashInfer-Trace tree's definitions have no workloads, and are left out."""
    problems = list(filter(None, map(problem_at, _visible_files(folder.rglob("*.json"), folder))))
    ready = [problem for problem in problems if not problem.tree or problem.workloads.exists()]
    if ready and len(ready) < len(problems):
        log.warning("Left out %d definitions that have no workloads.", len(problems) - len(ready))
    return ready or problems


def _files_below(folder: Path) -> list[Path]:
    """List a folder's task files, which are all of one kind: Python, Parquet or JSON Lines."""
    if (folder / MANIFEST).is_file() and (captured := _visible_files(folder.glob("*.py"), folder)):
        return captured  # its kernels are in a folder below
    # The rest of a checkout is KernelBench's own code and results.
    if levels := _visible_files(folder.glob("KernelBench/level[0-9]*/*.py"), folder):
        return levels
    files = _visible_files(folder.rglob("*"), folder)
    scripts, shards, lines = ([f for f in files if f.suffix.lower() == end] for end in (".py", ".parquet", ".jsonl"))
    if scripts and shards:
        examples = printable(f"{scripts[0].relative_to(folder)} and {shards[0].relative_to(folder)}")
        raise UserError(f"The folder {folder} holds both Python and Parquet files ({examples}). Name a part of it.")
    if not (chosen := scripts or shards or lines):  # JSON Lines beside tasks are usually results
        raise UserError(f"The folder {folder} holds no task files (*.py, *.parquet or *.jsonl).")
    return chosen


def _visible_files(files: Iterable[Path], folder: Path) -> list[Path]:
    visible = (f for f in files if not any(part.startswith((".", "__")) for part in f.relative_to(folder).parts))
    return sorted((f for f in visible if not f.is_dir()), key=_numeric_order)


def _numeric_order(path: Path) -> tuple[list[str], Path]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts], path
