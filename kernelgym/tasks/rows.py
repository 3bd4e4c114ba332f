"""Turning a data set's rows into tasks. A row may have the columns of KernelBench, Dr. Kernel or KernelBook."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kernelgym.errors import UserError
from kernelgym.files import normalise_text
from kernelgym.tasks.reporting import read_valid
from kernelgym.tasks.task import Task
from kernelgym.text import printable

_SOURCES = ("code", "source", "reference_code", "python_code", "ground_truth", "reward_model.ground_truth")
_IDS = ("problem_id", "id", "uuid")
_DETAILS = ("name", "module_name", "level", "entry_point", *_IDS)  # at the top of the row, or else in `extra_info`
_COLUMNS = frozenset((*_SOURCES, *_DETAILS, "prompt", "reward_model", "extra_info"))
_ROLES = ("system", "user", "assistant")

# KernelBook's rows import these from a module of the tool that made them, which no package has.
_HELPER_IMPORT = re.compile(r"^from _paritybench_helpers import ([\w, ]+)$", re.MULTILINE)
_HELPERS = {
    "_mock_config": """\
class _mock_config(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__
""",
    "_mock_layer": """\
def _mock_layer(in_features=None, out_features=None, bias=True):
    from torch import nn

    return nn.Linear(in_features, out_features, bias) if in_features and out_features else nn.ReLU()
""",
}


def from_rows(rows: Iterable[tuple[str, object]], origin: str) -> list[Task]:
    """Make a task of each good row. Each row is paired with its location, for the warning about a bad one."""
    return read_valid(rows, _from_row, origin, "row")


def _from_row(row: object) -> Task:
    fields = _fields(row, "the row", _COLUMNS)
    if reward_model := _fields(fields.get("reward_model", {}), "'reward_model'", ("ground_truth",)):
        fields["reward_model.ground_truth"] = reward_model["ground_truth"]
    fields = _fields(fields.get("extra_info", {}), "'extra_info'", _DETAILS) | fields
    source, module = _HELPER_IMPORT.sub(_helpers, _source(fields)), _label(fields, "module_name")
    entry_point = _label(fields, "entry_point") or "Model"
    if not entry_point.isidentifier() or entry_point not in source:
        raise UserError(f"the source has no class '{entry_point:.40}'. Give the class's name as 'entry_point'.")
    task = Task(
        _label(fields, "name") or "",
        source,
        entry_point=entry_point,
        prompt=_prompt(fields.get("prompt", [])),
        level=_level(fields),
        id=_label(fields, *_IDS),
    )
    return task if task.name else replace(task, name=f"{module}_{task.hash[:8]}" if module else _default_name(task))


def _helpers(statement: re.Match[str]) -> str:
    """Define what an import of KernelBook's helpers names. An import of any other name is left to fail."""
    names = [name.strip() for name in statement[1].split(",")]
    return "\n\n".join(_HELPERS[name] for name in names) if set(names) <= set(_HELPERS) else statement[0]


def _fields(value: object, what: str, wanted: Iterable[str]) -> dict[str, Any]:
    """Return the wanted fields that are not empty, under lower-case keys. `value` is a dict or its JSON text."""
    while isinstance(value, str):
        value = _parse(value, what)
    if not isinstance(value, dict | None):
        raise UserError(f"{what} must be an object, but is a {type(value).__name__}.")
    fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, content in (value or {}).items():
        key = spelling.strip().lower()
        # pandas writes a missing value as NaN.
        if key not in wanted or content in (None, "") or (isinstance(content, float) and math.isnan(content)):
            continue
        if key in fields and fields[key] != content:
            raise UserError(f"'{spellings[key]}' and '{spelling}' are one column spelled two ways, and they disagree.")
        fields[key], spellings[key] = content, spelling
    return fields


def _parse(text: str, what: str) -> object:
    try:
        return json.loads(text.removeprefix("\ufeff"))  # concatenated files have byte-order marks inside
    except json.JSONDecodeError as error:
        raise UserError(f"{what} is not valid JSON ({error.msg}: character {error.pos + 1}).") from None


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"{what} must be text, but is a {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON allows a lone surrogate, but hashing and tokenizing would fail on one
        raise UserError(f"{what} holds half of a Unicode character.") from None
    return normalise_text(value)


def _source(fields: dict[str, Any]) -> str:
    texts = {key: _text(fields[key], f"'{key}'") for key in _SOURCES if isinstance(fields.get(key), str)}
    # A column of one of these names may hold something else, such as where the row came from.
    sources = {key: text for key, text in texts.items() if "get_inputs" in text}
    if not sources:
        raise UserError(f"no task's source (text that defines get_inputs) is in any of: {', '.join(_SOURCES)}.")
    (first, source), *others = sources.items()
    for key, other in others:
        if other.strip() != source.strip():
            raise UserError(f"'{first}' and '{key}' each hold a task's source, and they disagree.")
    return source


def _label(fields: dict[str, Any], *keys: str) -> str | None:
    """Return, as text, the value of the first key that the row has."""
    for key in keys:
        if (value := fields.get(key)) is None:
            continue
        if isinstance(value, float) and value.is_integer():  # pandas turns integers into floats if one is missing
            value = int(value)
        if isinstance(value, dict | list):
            raise UserError(f"'{key}' must be text or a number, but is a {type(value).__name__}.")
        return printable(str(value).strip())
    return None


def _level(fields: dict[str, Any]) -> int | None:
    if not (level := _label(fields, "level")):
        return None
    if not (number := re.fullmatch(r"(?:level[ _-]?)?(\d{1,9})(?:\.0)?", level.lower())):
        raise UserError(f"'level' must be a whole number, but is '{level:.40}'.")
    return int(number[1])


def _prompt(value: object) -> tuple[tuple[str, str], ...]:
    if isinstance(value, str):
        if not re.match(r'\s*(\[\s*[{"\]]|\{\s*")', value):  # plain text may start with a bracket too
            return (("user", _text(value, "'prompt'")),)
        value = _parse(value, "'prompt'")
    messages = tuple(map(_message, value if isinstance(value, list) else [value]))
    if messages and messages[-1][0] != "user":
        raise UserError(f"'prompt' must end with the user's message, but ends with the {messages[-1][0]}'s.")
    return tuple(message for message in messages if message[1])


def _message(value: object) -> tuple[str, str]:
    fields = _fields(value, "a message of 'prompt'", ("role", "content"))
    role = str(fields.get("role")).lower()
    if role not in _ROLES or (role == "user" and "content" not in fields):
        raise UserError(f"each message of 'prompt' needs a 'content' and a 'role' out of: {', '.join(_ROLES)}.")
    return role, _text(fields.get("content", ""), "a message's 'content'")


def _default_name(task: Task) -> str:
    """Name a task by the first calls in `forward` and its hash. A row number would change with sorting or filtering."""
    forward = task.source.rpartition("def forward")[2].partition("\ndef ")[0]
    calls = list(dict.fromkeys(re.findall(r"\.([A-Za-z]\w*)\(", forward)))
    return "_".join((*(calls[:3] or [task.entry_point]), task.hash[:8]))
