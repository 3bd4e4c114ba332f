"""Finds problems on disk, in either layout, and loads each as a task."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.files import read_records, read_text
from kernelgym.tasks.problems.records import Definition, Input, Workload, from_json, validated
from kernelgym.tasks.problems.task_source import task_source
from kernelgym.tasks.task import Task
from kernelgym.tasks.workloads import MAX_WORKLOADS

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"
DATA_VARIABLE = "FLASHINFER_TRACE_DIR"  # names another folder with safetensors files, as it does for both harnesses


@dataclass(frozen=True)
class Problem:
    """The two files of a problem. `tree` is the FlashInfer-Trace folder that they are in, if they are in one."""

    definition: Path
    workloads: Path
    tree: Path | None = None

    @property
    def name(self) -> str:
        return self.definition.stem if self.tree else self.definition.parent.name


def problem_at(file: Path) -> Problem | None:
    """The problem that a JSON file defines, if its name or its place says that it defines one."""
    if file.name == DEFINITION:
        return Problem(file, file.with_name(WORKLOADS))
    for folder in file.absolute().parents if file.suffix == ".json" else ():
        if folder.name == "definitions" and (workloads := folder.with_name("workloads")).is_dir():
            return Problem(file, workloads / file.absolute().relative_to(folder).with_suffix(".jsonl"), folder.parent)
    return None


def load(problem: Problem) -> Task:
    """Load a problem without running any of its code. Raise `UserError` if it is malformed."""
    definition = from_json(Definition, read_text(problem.definition, "definition"), str(problem.definition))
    workloads = [
        _with_files(validated(Workload, _unwrapped(record), where), problem)
        for where, record in read_records(problem.workloads, "workload file")
    ]
    if not 0 < len(workloads) <= MAX_WORKLOADS:
        raise UserError(f"{problem.workloads} has {len(workloads)} workloads. It must have 1 to {MAX_WORKLOADS}.")
    try:
        source = task_source(definition, workloads, plain=bool(problem.tree))
    except UserError as error:
        raise UserError(f"{problem.definition}: {error}") from None
    folder = problem.definition.absolute().parent
    number, level = re.match(r"[0-9]+(?=_|$)", folder.name), re.fullmatch(r"L([0-9])", folder.parent.name)
    name = re.sub(r"[^\w.+-]+", "_", definition.name)[:200].lstrip(".") or "problem"  # it may become a file's name
    return Task(name, source, level=int(level[1]) if level else None, id=str(int(number[0])) if number else None)


def _unwrapped(record: object) -> object:
    """FlashInfer-Trace stores a workload as a trace that has no solution."""
    return record.get("workload", record) if isinstance(record, dict) else record


def _with_files(workload: Workload, problem: Problem) -> Workload:
    def found(source: Input) -> Input:
        return source.model_copy(update={"path": _find(source.path, problem)}) if source.path else source

    return workload.model_copy(update={"inputs": {name: found(source) for name, source in workload.inputs.items()}})


def _find(path: str, problem: Problem) -> str:
    """Find a safetensors file from the problem's folder or one above it. Grading reports a file that is missing."""
    folder = (problem.tree or problem.definition.parent).resolve()
    places = [root / path for root in (folder, *folder.parents)]
    if data := os.environ.get(DATA_VARIABLE):  # the path may begin with that folder's own name
        parts = Path(path).parts
        places += [Path(data, *parts[start:]).absolute() for start in range(len(parts))]
    return str(next(filter(os.path.isfile, places), places[0]))
