"""The canonical form of a solution's code: without comments, and in one layout."""

import ast
import re
from contextlib import suppress
from functools import lru_cache
from itertools import chain

from kernelgym.errors import SolutionError
from kernelgym.grader.extract import parse_quietly
from rewards.verdict import Status

MAX_NESTING = 200
MAX_UNPARSED_NESTING = 80  # `ast.unparse` recurses, and whether that fails must not depend on the caller's stack
MAX_UNPARSED_NODES = 20_000  # far above any real kernel's; a reply that repeats itself must not hold up its caller
# Under some encodings, Python finds code in what was graded as a comment.
_ENCODING = re.compile(r"(?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@lru_cache(maxsize=256)
def canonical(written: str) -> str:
    """Return the canonical form, or raise the `SolutionError` for code that is not valid Python."""
    try:
        levels = _levels(tree := parse_quietly(written))
    except SyntaxError as error:
        raise SolutionError(Status.COMPILE_ERROR, f"SyntaxError: {error.msg}", error.lineno) from None
    except ValueError as error:
        raise SolutionError(Status.COMPILE_ERROR, str(error)) from None
    except (RecursionError, MemoryError):
        levels = []
    if not 0 < len(levels) <= MAX_NESTING:
        raise SolutionError(Status.COMPILE_ERROR, f"The code is nested more than {MAX_NESTING} levels deep.")
    if (declared := _ENCODING.match(written)) and _hides_code(written, declared[1]):
        raise SolutionError(Status.COMPILE_ERROR, f"The code declares the encoding {declared[1]}. It must be UTF-8.")
    nodes = list(chain.from_iterable(levels))
    if len(levels) > MAX_UNPARSED_NESTING or len(nodes) > MAX_UNPARSED_NODES:
        return written
    if any(isinstance(node, _DEFINITIONS) and node.decorator_list and node.col_offset for node in nodes):
        return written  # Triton dedents a kernel's text, so there even a comment's place can decide if it runs
    with suppress(ValueError, SyntaxError):  # a few literals cannot be written out again
        if ast.dump(parse_quietly(code := ast.unparse(tree) + "\n")) == ast.dump(tree):
            return code
    return written


def _hides_code(written: str, encoding: str) -> bool:
    try:
        return ast.dump(parse_quietly(written.encode().decode(encoding))) != ast.dump(parse_quietly(written))
    except (LookupError, ValueError, SyntaxError):  # then it runs nothing, and may be prose that ends in "coding:"
        return False


def _levels(tree: ast.AST) -> list[list[ast.AST]]:
    """Group a tree's nodes by their depth."""
    levels = [[tree]]
    while level := [child for node in levels[-1] for child in ast.iter_child_nodes(node)]:
        levels.append(level)
    return levels


def written_lines(code: str, written: str) -> dict[int, int]:
    """Map each line of the canonical `code` to the line on which its outermost node was written."""
    lines: dict[int, int] = {}
    for ours, theirs in zip(ast.walk(parse_quietly(code)), ast.walk(parse_quietly(written)), strict=True):
        if hasattr(ours, "lineno") and hasattr(theirs, "lineno"):
            lines.setdefault(ours.lineno, theirs.lineno)
    return lines
