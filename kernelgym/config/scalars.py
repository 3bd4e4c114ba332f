"""Makes YAML's values mean what people mean by them.

Left alone, YAML reads `0123` as 83, `1:30` as 90, a folder named `1.10` as 1.1, and `None` as a word.
"""

import re
from types import NoneType
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel

from kernelgym.errors import UserError

_TAG = "tag:yaml.org,2002:"
SHAPES = ["grader", "shapes"]
_NEVER_EMPTY = ("gpus", "url", "dir")  # for these, null does not mean none, so an empty value is a mistake


def section_of(annotation: Any) -> type[BaseModel] | None:
    return annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None


def as_meant(node: yaml.Node | None, schema: type[BaseModel], path: list[str], stored: bool = False) -> str:
    """Return the YAML text of `node`, the value at `path`, spelled so that it cannot be misread.

    A run's `stored` config may hold an empty value from a release that took it for null.
    """
    if node is None:  # nothing at all, which is what a shell leaves of key="" and of an unset variable
        if not path or path[-1] not in _NEVER_EMPTY:
            return ""
        node = yaml.ScalarNode(f"{_TAG}str", "", style='"')
    return str(yaml.serialize(_respelled(node, schema, path, stored), allow_unicode=True))


def _respelled(node: yaml.Node, schema: type[BaseModel], path: list[str], stored: bool) -> yaml.Node:
    types = _types_at(schema, _set_by(path))
    if _set_by(path) == SHAPES and node.value in ([], "None"):  # merging `{}` would keep the sizes of earlier layers
        return yaml.ScalarNode(f"{_TAG}null", "null")
    if isinstance(node, yaml.MappingNode):
        items = [
            (key, _respelled(value, schema, [*path, *str(key.value).split(".")], stored)) for key, value in node.value
        ]
        return yaml.MappingNode(node.tag, items)
    if NoneType in types and node.value in ("", []) and node.tag != f"{_TAG}null":
        if stored or path[-1] not in _NEVER_EMPTY:
            return yaml.ScalarNode(f"{_TAG}null", "null")
        raise UserError(f"'{'.'.join(path)}' is empty. Give it a value, or null for its default.")
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_respelled(item, schema, path, stored) for item in node.value])
    assert isinstance(node, yaml.ScalarNode)
    if node.style or node.tag == f"{_TAG}null":
        return node
    if node.value == "None" and (NoneType in types or "body" in path) and not stored:
        return yaml.ScalarNode(f"{_TAG}null", "null")
    is_text = any(kind is str or isinstance(kind, str) for kind in types) and not types & {int, float, bool}
    if is_text or (node.tag in (f"{_TAG}int", f"{_TAG}float") and ":" in node.value):
        return yaml.ScalarNode(f"{_TAG}str", node.value, style='"')
    if padded := re.fullmatch(r"([-+]?)0+(\d+)", node.value.replace("_", "")):
        return yaml.ScalarNode(f"{_TAG}int", padded[1] + padded[2])
    return node


def _set_by(path: list[str]) -> list[str]:
    """The key that a value sets. An ablation's variants and grid hold keys of the whole config."""
    match path:
        case ["ablation", "variants", _, *key] | ["ablation", "grid", *key] if key:
            return key
    return path


def _types_at(schema: type[BaseModel], path: list[str]) -> set[Any]:
    """The types that a key's value, or an item of it, may have. The set is empty for a key that the schema lacks."""
    annotation: Any = schema
    for name in path:
        if not (section := section_of(annotation)) or name not in section.model_fields:
            return set()
        annotation = section.model_fields[name].annotation
    return set(_leaves(annotation))


def _leaves(annotation: Any) -> list[Any]:
    if get_origin(annotation) is dict:
        return []
    return [leaf for part in get_args(annotation) for leaf in _leaves(part)] or [annotation]
