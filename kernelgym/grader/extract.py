"""Extracts the code from a model's reply."""

import re
import textwrap
from collections.abc import Iterator

from kernelgym.errors import SolutionError
from kernelgym.files import normalise_text
from rewards.verdict import Status

MAX_REPLY_CHARS = 1_000_000
MAX_CODE_CHARS = 100_000
THINK, END_THINK = "<think>", "</think>"
# A tag in quotes or in inline code is only mentioned. A fence or a docstring may follow the end of thinking.
_THINK_TAG = re.compile(f"(?<![`'\"]){THINK}")
_END_THINK_TAG = re.compile(f"{END_THINK}(?!`(?!`)|'(?!')|\"(?!\"))")
_OPENING = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+([\w+#.-]*+)[^`]*+$")
_ENTRY = re.compile(r"^[ \t]*+(class[ \t]++\w+New\b|ModelNew[ \t]*+=)", re.MULTILINE)
_CODE_LINE = re.compile(r"(import \w|from [\w.]++ import |class \w|def \w|@\w|#!|\"\"\"|''')")
_PYTHON = ("", "python", "python3", "py", "triton")


def extract_code(reply: str, entry: str = "ModelNew") -> str:
    """Return the last code block that defines `ModelNew`, after any thinking, or the whole reply if that is source."""
    if len(reply) > MAX_REPLY_CHARS:
        raise SolutionError(Status.NO_CODE, f"The reply is longer than {MAX_REPLY_CHARS} characters.")
    text = normalise_text(reply.encode(errors="replace").decode())
    code = text if _is_source(text) else _from_reply(text, entry)
    if len(code) > MAX_CODE_CHARS:
        raise SolutionError(Status.COMPILE_ERROR, f"The code is longer than {MAX_CODE_CHARS} characters.")
    return code.rstrip() + "\n"


def final_answer(reply: str) -> str:
    """The reply without its thinking. Thinking that was never closed runs to the reply's end."""
    *thought, answer = _END_THINK_TAG.split(reply)
    lines, fence = answer.split("\n"), ""
    for at, line in enumerate(lines):
        if fence:
            fence = "" if line.lstrip().startswith(fence) else fence
        elif tag := _THINK_TAG.search(line):
            return "\n".join([*lines[:at], line[: tag.start()]]).strip()
        elif opening := _opening(line):
            fence = opening[1]
    return answer.lstrip() if thought else answer


def has_thinking(reply: str) -> bool:
    """Whether a tag opens or closes thinking anywhere in the reply."""
    return bool(_THINK_TAG.search(reply) or _END_THINK_TAG.search(reply))


def as_reply(solution: str) -> str:
    """Format a solution as the prompts ask: bare source goes in a code block, and a whole reply stays as it is."""
    fenced = any(_ENTRY.search(block) for block in _blocks(solution))
    if fenced or _END_THINK_TAG.search(solution):  # in a code block, that tag would cut the code in two
        return solution
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`{3,}", solution))])
    return f"{fence}python\n{solution.strip()}\n{fence}"


def _is_source(text: str) -> bool:
    """Whether a text is bare source. Source may quote a fence in a docstring, so the first line decides."""
    first = next((line for line in text.split("\n") if line.strip() and not line.startswith("# ")), "")
    return bool(_CODE_LINE.match(first)) and not any(_ENTRY.search(block) for block in _blocks(text))


def _from_reply(text: str, entry: str) -> str:
    answer = final_answer(text)
    blocks = [block for block in _blocks(answer) if block.strip()]
    if not blocks and _ENTRY.search(answer):
        return answer
    if not blocks and _THINK_TAG.search(_END_THINK_TAG.split(text)[-1]):
        raise SolutionError(Status.NO_CODE, "The reply ended while it was still thinking, before any answer.")
    if not blocks:
        raise SolutionError(Status.NO_CODE, f"The reply has no code. Give one ```python block that defines {entry}.")
    last = max((at for at, block in enumerate(blocks) if _ENTRY.search(block)), default=len(blocks) - 1)
    # A block without imports continues the ones before it.
    first = max((at for at in range(last + 1) if re.search(r"^(import|from) ", blocks[at], re.MULTILINE)), default=last)
    return "\n\n".join(blocks[first : last + 1])


def _blocks(text: str) -> Iterator[str]:
    """Yield each fenced block of Python, even one that the end of the reply cut off."""
    fence, language, lines = "", "", list[str]()
    for line in (*text.split("\n"), None):
        if not fence:
            if line and (opening := _opening(line)):
                fence, language, lines = opening[1], opening[2].lower(), []
        elif line is None or line.lstrip().startswith(fence):
            if language in _PYTHON:
                yield textwrap.dedent("\n".join(lines))
            fence = ""
        else:
            lines.append(line)


def _opening(line: str) -> re.Match[str] | None:
    """Match an opening fence, which starts a line, or ends a line of prose if it names Python."""
    opening = _OPENING.match(line.lstrip())
    if opening is None and line.rstrip().endswith("```python"):
        return _OPENING.match("```python")
    return opening
