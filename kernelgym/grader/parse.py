"""The parse stage. It turns a reply into a canonical program, without comments and in one layout.

Solutions with the same canonical program can share a verdict: nothing that tells them apart reaches a runner, even one
that reads its own file.
"""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain

from kernelgym.errors import SolutionError, UserError
from kernelgym.grader import feedback
from kernelgym.grader.blame import describe_failure
from kernelgym.grader.extract import extract, parse_quietly
from kernelgym.grader.messages import infra_verdict
from kernelgym.tasks import Task
from rewards.verdict import Status, Verdict

MAX_NESTING = 200
MAX_UNPARSED_NESTING = 80  # `ast.unparse` recurses, and whether that fails must not depend on the caller's stack
MAX_UNPARSED_NODES = 20_000  # far above any real kernel's; a reply that repeats itself must not hold up its caller
# Under some encodings, Python finds code in what was graded as a comment.
_ENCODING = re.compile(r"(?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Source:
    """A solution's code, both as it was `written` and in the canonical form that is graded."""

    task: Task
    written: str
    code: str
    refusal: Verdict | None = None  # the verdict if there is nothing to run, in which case `code` is the reply
    left_out: int = 0  # the Python blocks in the reply's answer that are not graded

    def localise(self, verdict: Verdict) -> Verdict:
        """Fit a verdict on `code` to this reply: it cites lines as the author wrote them, and names left-out blocks."""

        def fitted(text: str) -> str:
            return text if self.written == self.code else feedback.relocated(text, self.written, self._lines)

        try:
            others = tuple(replace(other, feedback=fitted(other.feedback)) for other in verdict.other_shapes)
            words = feedback.with_left_out(fitted(verdict.feedback), self.left_out if verdict.status.scored else 0)
        except Exception as error:  # noqa: BLE001 - a bug of ours must cost one verdict, and not a batch
            return infra_verdict(self.task, describe_failure(error))
        return replace(verdict, feedback=words, other_shapes=others)

    def _lines(self) -> dict[int, int]:
        """Map each line of `code` to the line on which its outermost node was written."""
        lines: dict[int, int] = {}
        for ours, theirs in zip(ast.walk(parse_quietly(self.code)), ast.walk(parse_quietly(self.written)), strict=True):
            if hasattr(ours, "lineno") and hasattr(theirs, "lineno"):
                lines.setdefault(ours.lineno, theirs.lineno)
        return lines


def read_source(task: Task, reply: str) -> Source:
    """Extract and parse the code in a reply, without running any of it."""
    if not isinstance(task, Task) or not isinstance(reply, str):
        got = f"{type(task).__name__} and {type(reply).__name__}"
        raise UserError(f"Grading takes a Task and the solution's text, but got {got}.")
    written, left_out = "", 0
    try:
        written, left_out = extract(reply, task.solution_class)
        return Source(task, written, _canonical(written), left_out=left_out)
    except SolutionError as error:
        return Source(task, reply, reply, feedback.failure_verdict(error, written), left_out)
    except Exception as error:  # noqa: BLE001 - a bug of ours must cost one verdict, and not a batch
        return Source(task, reply, reply, infra_verdict(task, describe_failure(error)))


@lru_cache(maxsize=256)
def _canonical(written: str) -> str:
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
