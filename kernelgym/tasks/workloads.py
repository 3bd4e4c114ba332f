"""A task's workloads: the sets of sizes at which it is graded. None of the task's code runs here.

A workload gives values to some of the task's top-level constants, which are its axes. They come from `grader.shapes`,
or else from a literal list named `WORKLOADS` in the task's source. Since that list is part of the source, it is part of
the task's hash, and it goes wherever the task does.
"""

import ast
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from kernelgym.errors import TaskError, suggest
from kernelgym.tasks.task import Task

LIST_NAME = "WORKLOADS"
MAX_WORKLOADS = 256


class WorkloadSpec(BaseModel):
    """One entry of `WORKLOADS`. An entry without the key `axes` is short for one that has only that key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    axes: dict[str, JsonValue | tuple[int, ...]]
    weight: float = Field(1.0, gt=0)  # in the mean of the speedups
    id: str | None = Field(None, max_length=200)
    tolerance: dict[str, float | bool | None] = {}  # for a protocol that takes its tolerances from the task


def workloads_of(task: Task, shapes: Mapping[str, Sequence[int]] | None = None) -> list[WorkloadSpec]:
    """List a task's workloads: each combination of `shapes`, or else its own. An ordinary task has none.

    Raise `TaskError` if the task's list is malformed, or if an axis is not one of the task's constants.
    """
    if not shapes and LIST_NAME not in task.source:
        return []
    specs = list(_listed(task.source))
    if shapes:
        tolerance = specs[0].tolerance if specs else {}
        combinations = (dict(zip(shapes, sizes, strict=True)) for sizes in product(*shapes.values()))
        specs = [WorkloadSpec.model_validate({"axes": axes, "tolerance": tolerance}) for axes in combinations]
    constants = dict(_assignments(task.source))
    for name in dict.fromkeys(name for spec in specs for name in spec.axes):
        if name not in constants or name == LIST_NAME:
            known = [
                other for other, node in constants.items() if isinstance(node, ast.Constant | ast.BinOp | ast.Tuple)
            ]
            hint = suggest(name, known) if known else "Its sizes must be named at its top level, as in seq_len = 128."
            if name in WorkloadSpec.model_fields and not shapes:
                hint = f'Write such an entry as {{"axes": {{...}}, "{name}": ...}}.'
            raise TaskError(f"it has no axis or top-level constant '{name}'. {hint}")
    return specs


def at_workload(task: Task, spec: WorkloadSpec, with_tolerance: bool = True) -> Task:
    """The task with a workload's values in place of its constants. Of its list, only that one's tolerance is left."""
    own = [{"axes": {}, "tolerance": spec.tolerance}] if spec.tolerance and with_tolerance else []
    values: dict[str, Any] = {**spec.axes, LIST_NAME: own}
    text = task.source.encode()
    edits: dict[tuple[int, int], str] = {}
    for statement in _statements(task.source):
        for name, node in ((name, node) for name, node in _assigned(statement) if name in values):
            if isinstance(statement, ast.Assign) and len(statement.targets) > 1:  # in `M = N = 64`, N keeps the value
                _, end = _span(text, statement)
                edits[end, end] = f"{edits.get((end, end), '')}; {name} = {values[name]!r}"
            else:
                edits[_span(text, node)] = repr(values[name])
    for (start, end), new in sorted(edits.items(), reverse=True):
        text = text[:start] + new.encode() + text[end:]
    return replace(task, source=text.decode())


def hidden_places(task: Task, workloads: int, hidden: int) -> frozenset[int]:
    """Choose the workloads that a policy is not shown. The first is always shown, and the task fixes the choice."""
    later = range(1, workloads)
    return frozenset(random.Random(f"hidden {task.hash}").sample(later, min(hidden, len(later))))


def without_list(source: str) -> str:
    """A task's source without its list of workloads, for a prompt."""
    text = source.encode()
    for statement in reversed(_statements(source) if LIST_NAME in source else ()):
        if is_list(statement):
            start, end = _span(text, statement)
            text = text[:start] + text[end:].lstrip(b"\n; ")
    return text.decode()


def is_list(statement: ast.stmt) -> bool:
    """Whether a top-level statement is the list of workloads."""
    return any(name == LIST_NAME for name, _ in _assigned(statement))


def describe_axes(axes: Mapping[str, object]) -> str:
    """Spell a workload's numbers, as in `batch=4, seq_len=128`."""
    shown = {name: value for name, value in axes.items() if not isinstance(value, str | dict | None)}
    return ", ".join(f"{name}={value}" for name, value in shown.items()) or "the task's own sizes"


@lru_cache(maxsize=64)
def _listed(source: str) -> tuple[WorkloadSpec, ...]:
    if (node := dict(_assignments(source)).get(LIST_NAME)) is None:
        return ()
    try:
        entries = ast.literal_eval(node)
    except (ValueError, TypeError):
        entries = None
    uses = (part for statement in _statements(source) for part in ast.walk(statement) if isinstance(part, ast.Name))
    if sum(part.id == LIST_NAME for part in uses) > 1:  # the list is read from the text, so a change would be lost
        raise TaskError(f"{LIST_NAME} must be assigned once, and not be changed or used by the task's code")
    if not isinstance(entries, list | tuple) or not all(isinstance(entry, dict) for entry in entries):
        raise TaskError(f'{LIST_NAME} must be a list of literal dicts, as in [{{"seq_len": 128}}, {{"seq_len": 1000}}]')
    if len(entries) > MAX_WORKLOADS:
        raise TaskError(f"it has {len(entries)} workloads, and the limit is {MAX_WORKLOADS}")
    return tuple(_spec(place, entry) for place, entry in enumerate(entries))


def _spec(place: int, entry: dict[str, Any]) -> WorkloadSpec:
    try:
        return WorkloadSpec.model_validate(entry if isinstance(entry.get("axes"), dict) else {"axes": entry})
    except ValidationError as error:
        problem = error.errors()[0]
        raise TaskError(f"{LIST_NAME}[{place}] has a bad '{problem['loc'][0]}': {problem['msg']}") from None


@lru_cache(maxsize=64)
def _statements(source: str) -> Sequence[ast.stmt]:
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):  # loading the task reports it
        return ast.parse(source).body
    return ()


def _assignments(source: str) -> Iterator[tuple[str, ast.expr]]:
    return (pair for statement in _statements(source) for pair in _assigned(statement))


def _assigned(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name that a statement gives a value of its own, with that value."""
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from ((to.id, value) for to, value in zip(targets, values, strict=True) if isinstance(to, ast.Name))
        case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield name, value
        case ast.Assign(targets, value):
            yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))


def _span(text: bytes, node: ast.expr | ast.stmt) -> tuple[int, int]:
    lines = text.split(b"\n")
    start, end = (
        sum(len(line) + 1 for line in lines[: (number or 1) - 1]) for number in (node.lineno, node.end_lineno)
    )
    return start + node.col_offset, end + (node.end_col_offset or 0)
