"""Writes the tables in `docs/config.md` from the schema: python -m docs.config_reference"""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trainers.config import Config

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- python -m docs.config_reference writes the rest from the schema. -->\n"
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def keys(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def page() -> str:
    lines = []
    for section, entries in groupby(keys(Config), lambda entry: entry[0].partition(".")[0]):
        lines += ["", f"## {section}", "", "| Key | Default | Allowed | Meaning |", "|---|---|---|---|"]
        lines += (_row(key, field) for key, field in entries)
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


def _row(key: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"Describe {key} in a string under its field.")
    default = "required" if field.is_required() else _shown(field.get_default(call_default_factory=True))
    literals = (kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal)
    allowed = [_shown(choice) for literal in literals for choice in get_args(literal)]
    allowed += (
        f"{sign} {getattr(rule, b)}" for rule in field.metadata for b, sign in _BOUNDS.items() if hasattr(rule, b)
    )
    return f"| `{key}` | {default} | {', '.join(allowed)} | {' '.join(field.description.split()).removesuffix('.')} |"


def _shown(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
