"""`tree.jsonl`, which has a line for each task and for each candidate. `docs/search.md` gives the format."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from kernelgym.errors import UserError
from trainers.run.disk import writing
from trainers.search.tree import Node, Tree

TREE = "tree.jsonl"
VERSION = 1
_NODE = TypeAdapter(Node)


def read_trees(run: Path) -> list[Tree]:
    """Read a search's trees, or none if the run is no search. A last line that a crash cut short is ignored."""
    trees: dict[str, Tree] = {}
    lines = (run / TREE).read_bytes().split(b"\n")[:-1] if (run / TREE).is_file() else []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            if record.pop("version") != VERSION:
                raise UserError(f"{run / TREE}, line {number}, is from a later release.")
            if "opening" in record:
                trees[record["task_hash"]] = Tree(**record)
            else:
                tree = trees[record.pop("task_hash")]
                node = _NODE.validate_python(record)
                tree.nodes[node.id] = node
                tree.parent_of(node)
        except UserError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{run / TREE}, line {number}, is damaged: {str(error).partition(chr(10))[0]}") from None
    return list(trees.values())


def add_tree(run: Path, tree: Tree) -> None:
    append_line(run / TREE, {name: getattr(tree, name) for name in ("name", "task_hash", "share", "opening")})


def add_node(run: Path, tree: Tree, node: Node) -> None:
    fields = {name: getattr(node, name) for name in Node.__dataclass_fields__} | {"verdict": node.verdict.to_dict()}
    append_line(run / TREE, {"task_hash": tree.task_hash, **fields})
    tree.nodes[node.id] = node


def drop_torn_line(path: Path) -> None:
    if path.is_file():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    with writing(path), path.open("ab", buffering=0) as lines:
        lines.write(json.dumps({"version": VERSION, **record}).encode() + b"\n")
