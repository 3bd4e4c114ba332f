"""Extracts the solution's code from a model's reply."""

import ast
import builtins
import re
import textwrap
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from kernelgym.errors import SolutionError
from kernelgym.files import normalise_text
from kernelgym.grader.markup import (
    ENDS_THINKING,
    ENTRY,
    OPENS_THINKING,
    TRIPLE_QUOTE,
    code_blocks,
    final_answer,
    tagged_answer,
)
from rewards.verdict import Status

MAX_REPLY_CHARS = 1_000_000
MAX_CODE_CHARS = 100_000
MAX_BLOCKS = 16  # that are searched for a missing name
_CODE_LINE = re.compile(r"(import \w|from [\w.]++ import |class \w|def \w|@\w|#!|\"\"\"|''')")
_RUN = re.compile(r"^def run\(", re.MULTILINE)  # a solution to a problem may define only this
_IMPORT = re.compile(r"^(import|from) ", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PARSING = threading.Lock()  # the warning filters are the whole process's


class Extraction(NamedTuple):
    """The code to grade, and how many of the answer's Python blocks are not part of it."""

    code: str
    left_out: int = 0


@lru_cache(maxsize=256)  # the pool, the environment and the trainer each ask for the same reply
def extract(reply: str, entry: str = "ModelNew") -> Extraction:
    """Find the solution after any thinking: the last block that defines `ModelNew`, with the blocks that it needs."""
    if len(reply) > MAX_REPLY_CHARS:
        raise SolutionError(Status.NO_CODE, f"The reply is longer than {MAX_REPLY_CHARS} characters.")
    text = normalise_text(reply.encode(errors="replace").decode())
    code, left_out = Extraction(text) if _is_source(text) else _from_reply(text, entry)
    if len(code) > MAX_CODE_CHARS:
        raise SolutionError(Status.COMPILE_ERROR, f"The code is longer than {MAX_CODE_CHARS} characters.")
    return Extraction(code.rstrip() + "\n", left_out)


def extract_code(reply: str, entry: str = "ModelNew") -> str:
    return extract(reply, entry).code


def code_in(reply: str) -> str:
    """Return the reply's solution, or "" if it has none."""
    with suppress(SolutionError):
        return extract(reply, "ModelNew").code
    return ""


def as_reply(solution: str) -> str:
    """Format a solution as the prompts ask: bare source goes in a code block, and a whole reply stays as it is."""
    fenced = any(ENTRY.search(block) for block in code_blocks(solution))
    if fenced or ENDS_THINKING.search(solution):  # in a code block, that tag would cut the code in two
        return solution
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", solution))])
    return f"{fence}python\n{solution.strip()}\n{fence}"


def parse_quietly(code: str) -> ast.Module:
    with _PARSING, warnings.catch_warnings(action="ignore"):
        return ast.parse(code)


def _is_source(text: str) -> bool:
    """Whether a text is bare source. Source may quote a fence in a docstring, so the first line decides."""
    first = next((line for line in text.split("\n") if line.strip() and not line.startswith("# ")), "")
    return bool(_CODE_LINE.match(first)) and not any(ENTRY.search(block) for block in code_blocks(text))


def _from_reply(text: str, entry: str) -> Extraction:
    answer = final_answer(text)
    blocks = [block for block in code_blocks(answer) if block.strip()]
    tagged = textwrap.dedent(tagged_answer(answer)).lstrip("\n")
    bare = _is_source(tagged) and _tree(tagged)
    if (ENTRY.search(tagged) and (not blocks or bare)) or (_RUN.search(tagged) and not blocks and bare):
        return Extraction(tagged, len(blocks) - len(list(code_blocks(tagged))))
    if not blocks and OPENS_THINKING.search(ENDS_THINKING.split(text)[-1]):
        raise SolutionError(Status.NO_CODE, "The reply ended while it was still thinking, before any answer.")
    if not blocks:
        raise SolutionError(Status.NO_CODE, f"The reply has no code. Give one ```python block that defines {entry}.")
    found = _join(blocks)
    # A draft with a string that never ends would hide every later fence.
    plain = [block for block in code_blocks(answer, False) if block.strip()] if TRIPLE_QUOTE.search(answer) else blocks
    return _join(plain) if plain and plain != blocks and not _tree(found.code) else found


def _join(blocks: list[str]) -> Extraction:
    """Join the last block that defines the solution's class with the blocks that it continues or takes names from."""
    entry = ENTRY if any(map(ENTRY.search, blocks)) else _RUN
    last = max((at for at, block in enumerate(blocks) if entry.search(block)), default=len(blocks) - 1)
    # A block without imports continues the ones before it.
    first = max((at for at in range(last + 1) if _IMPORT.search(blocks[at])), default=last)
    chosen = set(range(first, last + 1))
    if others := [at for at in range(len(blocks)) if at not in chosen][-MAX_BLOCKS:]:
        bound, used = _names("\n\n".join(blocks[first : last + 1]))
        defined = {at: top_level_names(blocks[at]) for at in reversed(others)}  # a later version wins
        while needed := [at for at, names in defined.items() if at not in chosen and names & (used - bound)]:
            chosen.add(needed[0])
            more_bound, more_used = _names(blocks[needed[0]])
            bound, used = bound | more_bound, used | more_used
    # A block that comes before any import may need the imports of a later one.
    start = min((at for at in chosen if _IMPORT.search(blocks[at])), default=0)
    ordered = sorted(chosen, key=lambda at: (at < start, at))
    return Extraction("\n\n".join(blocks[at] for at in ordered), len(blocks) - len(chosen))


def _tree(code: str) -> ast.Module | None:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return parse_quietly(code) if len(code) <= MAX_CODE_CHARS else None
    return None


def _names(code: str) -> tuple[set[str], set[str]]:
    """The names that the code binds, in any scope, and those that it reads."""
    nodes = list(ast.walk(tree)) if (tree := _tree(code)) else []
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return {name for node in nodes if (name := _bound_by(node))}, used - vars(builtins).keys()


def top_level_names(code: str) -> set[str | None]:
    statements = tree.body if (tree := _tree(code)) else []
    nodes = (node for part in statements for node in ([part] if isinstance(part, _DEFINITIONS) else ast.walk(part)))
    return set(map(_bound_by, nodes))


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
    return node.name if isinstance(node, _DEFINITIONS) else None
