"""The canonical form of a solution's code: without comments, and in one layout."""

import ast
import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kernelgym.errors import SolutionError
from kernelgym.grader.extract import parse_quietly
from rewards.verdict import Status

MAX_NESTING = 200
MAX_UNPARSED_NESTING = 80  # `ast.unparse` recurses, and whether that fails must not depend on the caller's stack
MAX_UNPARSED_NODES = 20_000  # far above any real kernel's; a reply that repeats itself must not hold up its caller
# Under some encodings, Python finds code in what was graded as a comment.
_ENCODING = re.compile(r"(?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Flattened(NamedTuple):
    """A tree's nodes by depth. Equal `fields` mean equal trees, and take a fraction of `ast.dump`'s time."""

    nodes: list[ast.AST]
    depth: int
    fields: list[object]


@lru_cache(maxsize=256)
def canonical(written: str) -> str:
    """Return the canonical form, or raise the `SolutionError` for code that is not valid Python."""
    try:
        nodes, depth, fields = _flatten(tree := parse_quietly(written))
    except SyntaxError as error:
        raise SolutionError(Status.COMPILE_ERROR, f"SyntaxError: {error.msg}", error.lineno) from None
    except ValueError as error:
        raise SolutionError(Status.COMPILE_ERROR, str(error)) from None
    except (RecursionError, MemoryError):
        depth = 0
    if not 0 < depth <= MAX_NESTING:
        raise SolutionError(Status.COMPILE_ERROR, f"The code is nested more than {MAX_NESTING} levels deep.")
    if (declared := _ENCODING.match(written)) and _hides_code(written, declared[1]):
        raise SolutionError(Status.COMPILE_ERROR, f"The code declares the encoding {declared[1]}. It must be UTF-8.")
    if depth > MAX_UNPARSED_NESTING or len(nodes) > MAX_UNPARSED_NODES:
        return written
    if any(isinstance(node, _DEFINITIONS) and node.decorator_list and node.col_offset for node in nodes):
        return written  # Triton dedents a kernel's text, so there even a comment's place can decide if it runs
    with suppress(ValueError, SyntaxError):  # a few literals cannot be written out again
        if (code := ast.unparse(tree) + "\n") == written or _flatten(parse_quietly(code)).fields == fields:
            return code
    return written


def _hides_code(written: str, encoding: str) -> bool:
    try:
        return ast.dump(parse_quietly(written.encode().decode(encoding))) != ast.dump(parse_quietly(written))
    except (LookupError, ValueError, SyntaxError):  # then it runs nothing, and may be prose that ends in "coding:"
        return False


def _flatten(tree: ast.AST) -> _Flattened:
    nodes, start, depth, fields = [tree], 0, 0, list[object]()
    while level := nodes[start:]:
        start, depth = len(nodes), depth + 1
        for node in level:
            for name in node._fields:
                if isinstance(value := getattr(node, name, None), ast.AST):
                    nodes.append(value)
                    fields.append(type(value))
                elif type(value) is list:
                    nodes += [item for item in value if isinstance(item, ast.AST)]
                    fields.append([type(item) if isinstance(item, ast.AST) else item for item in value])
                else:
                    fields += type(value), value
    return _Flattened(nodes, depth, fields)


def written_lines(code: str, written: str) -> dict[int, int]:
    """Map each line of the canonical `code` to the line on which its outermost node was written."""
    lines: dict[int, int] = {}
    for ours, theirs in zip(ast.walk(parse_quietly(code)), ast.walk(parse_quietly(written)), strict=True):
        if hasattr(ours, "lineno") and hasattr(theirs, "lineno"):
            lines.setdefault(ours.lineno, theirs.lineno)
    return lines
