"""Reads collections of model-written kernels, with the verdicts that their authors recorded on a GPU."""

import csv
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kernelgym import Task, UserError
from kernelgym.files import read_text

LABELS = ("pass", "mismatch", "error")
DLBLAS_OUTPUT = "dlblas/kernels/output"


@dataclass(frozen=True)
class Row:
    name: str  # its path in the collection
    task: Task
    solution: str
    label: str
    reference_ms: float | None
    kernel_ms: float | None

    @property
    def passed(self) -> bool:
        return self.label == "pass"


def read_rows(collection: Path, verdicts: Path, kernelbench: Path | None = None) -> list[Row]:
    """Read LLMKernel's rows, or DLBlas's if there is a checkout of KernelBench, which holds that collection's tasks."""
    table = csv.DictReader(read_text(verdicts, "list of verdicts").splitlines())
    path, label = ("program", "gpu") if kernelbench else ("kernel", "label")
    if missing := {"task", path, label}.difference(table.fieldnames or ()):
        hint = "DLBlas's list needs a checkout of KernelBench, and LLMKernel's takes none"
        raise UserError(f"{verdicts} has no column {min(missing)}. {hint}.")
    task, rows = cache(Task.from_file), []
    for row in table:
        text = read_text(collection / row[path], path)
        solution = json.loads(text)["code"] if kernelbench else text
        times = (float(row[key]) if row.get(key) else None for key in ("reference_ms", "kernel_ms"))
        rows.append(Row(row[path], task((kernelbench or collection) / row["task"]), solution, row[label], *times))
    return rows


def even_passes(collection: Path, kernelbench: Path) -> list[Row]:
    """Read the passes for even-numbered tasks from DLBlas's own records. A program is in several of its checkpoints."""
    rows: dict[str, Row] = {}
    for folder in sorted((collection / DLBLAS_OUTPUT).glob("level[123]_*")):
        level, name = folder.name.split("_", 1)
        if int(name.split("_")[0]) % 2 or not (source := kernelbench / "KernelBench" / level / f"{name}.py").exists():
            continue
        task = Task.from_file(source)
        for file in sorted(folder.glob("checkpoints/*/programs/*.json")):
            program = json.loads(read_text(file, "program"))
            if program["metrics"].get("correctness") and (ms := program["metrics"].get("runtime_ms", 0)) > 0:
                row = Row(str(file.relative_to(collection)), task, program["code"], "pass", None, ms)
                rows.setdefault(file.name, row)
    if not rows:
        raise UserError(f"{collection} has no passes for the even-numbered tasks of {kernelbench}.")
    return list(rows.values())


def balanced_sample(rows: Sequence[Row], count: int, seed: int) -> list[Row]:
    """Draw `count` rows, half of them passes. They keep their order, so a task's rows stay together."""
    draws, chosen = random.Random(seed), list[int]()
    for passed, wanted in (True, count // 2), (False, count - count // 2):
        places = [at for at, row in enumerate(rows) if row.passed == passed]
        if len(places) < wanted:
            kind = "passes" if passed else "failures"
            raise UserError(f"A sample of {count} needs {wanted} {kind}, and the list has {len(places)}.")
        chosen += draws.sample(places, wanted)
    return [rows[at] for at in sorted(chosen)]
