"""What `check` does for a problem: it reads a solution file's name and language, and writes traces."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from kernelgym.errors import SolutionError, UserError
from kernelgym.tasks import Task
from kernelgym.tasks.problems.records import Solution, from_json
from kernelgym.tasks.problems.signature import signature_of
from kernelgym.tasks.problems.solutions import backend_for, looks_like_solution
from kernelgym.tasks.problems.traces import traces
from rewards.verdict import Verdict


def solution_in(task: Task, text: str, path: Path) -> Solution | None:
    """The solution that a text holds, if it is a valid JSON file of sources. Grading reports an invalid one."""
    try:
        solution = from_json(Solution, text, str(path)) if looks_like_solution(text) else None
    except UserError:
        return None
    if solution and not signature_of(task.source):
        raise UserError(f"{path} is a solution to a problem, but the task is no folder with a definition.json.")
    return solution


def backend_override(solution: Solution | None, overrides: Sequence[str]) -> list[str]:
    """The override that chooses the solution's own language, unless the user has chosen one."""
    if solution and not any(item.startswith("grader.backend=") for item in overrides):
        with suppress(SolutionError):  # the verdict will name the language
            return [f"grader.backend={backend}"] if (backend := backend_for(solution)) else []
    return []


def check_traces_file(path: Path, task: Task) -> None:
    """Refuse `--traces` before grading, if it cannot work."""
    if not signature_of(task.source):
        raise UserError(f"--traces needs a problem with a definition.json, and {task.name} is an ordinary task.")
    _append(path, "")


def append_traces(path: Path, task: Task, name: str, verdict: Verdict, shapes: Mapping[str, Sequence[int]]) -> None:
    _append(path, "".join(json.dumps(trace) + "\n" for trace in traces(task, name, verdict, shapes)))


def _append(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write traces to {path}: {error.strerror}.") from None
