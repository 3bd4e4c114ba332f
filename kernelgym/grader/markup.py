"""The markup in a model's reply: tags around thinking, tags around the answer, and fenced code blocks."""

import re
import textwrap
from collections.abc import Iterable, Iterator

THINK, END_THINK = "<think>", "</think>"  # the usual ones, which KernelGym writes itself
THINKING_TAGS = {  # each opening tag, with its closing one
    **{f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
ENTRY = re.compile(r"^[ \t]*+(class[ \t]++\w+New\b|ModelNew[ \t]*+=)", re.MULTILINE)


def any_of(texts: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, texts))})"


# A tag in quotes or in inline code is only mentioned. A fence or a docstring may follow the end of thinking.
OPENS_THINKING = re.compile(f"(?<![`'\"]){any_of(THINKING_TAGS)}")
ENDS_THINKING = re.compile(f"{any_of(THINKING_TAGS.values())}(?!`(?!`)|'(?!')|\"(?!\"))")
_OPENS_ANSWER = re.compile(r"(?<![`'\"])(?:<(?:answer|solution|code)>|<\|begin_of_solution\|>)")
_ENDS_ANSWER = re.compile(r"(?:</(?:answer|solution|code)>|<\|end_of_solution\|>)(?![`'\"])")
_OPENING = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+([\w+#.-]*+)[^`]*+$")
TRIPLE_QUOTE = re.compile("\"\"\"|'''")
_COMMENT = re.compile(r"#[ \t]*+$")
_PYTHON = ("", "python", "python3", "py", "triton")


def final_answer(reply: str) -> str:
    """Return the reply without its thinking. Thinking that was never closed runs to the reply's end.

    All that comes before the first closing tag is thinking, since a chat template may have opened it. A later closing
    tag ends thinking in the same way only if a solution follows it.
    """
    ends = list(ENDS_THINKING.finditer(reply))
    last_entry = max((entry.start() for entry in ENTRY.finditer(reply)), default=0) if ends[1:] else 0
    later = [end for end in ends[1:] if end.end() <= last_entry and not _is_comment(reply, end)]
    answer = reply[(later[-1] if later else ends[0]).end() :].lstrip() if ends else reply
    kept, fence, thinking, thought = [], "", False, False
    for line in answer.split("\n"):
        if not (fence or thinking) and (tag := OPENS_THINKING.search(line)):
            kept.append(line[: tag.start()])
            line, thinking, thought = line[tag.end() :], True, True
        if thinking:
            *closed, line = ENDS_THINKING.split(line)
            if thinking := not closed or bool(OPENS_THINKING.search(line)):
                continue
        if fence:
            fence = "" if _closes(line, fence) else fence
        elif opening := _opening(line):
            fence = opening[1]
        elif ENDS_THINKING.fullmatch(line.strip()):  # a stray tag
            continue
        kept.append(line)
    return "\n".join(kept).strip() if thought else "\n".join(kept)


def has_thinking(reply: str) -> bool:
    """Whether a tag opens or closes thinking anywhere in the reply."""
    return bool(OPENS_THINKING.search(reply) or ENDS_THINKING.search(reply))


def tagged_answer(text: str) -> str:
    """Return what stands between the last answer tags, or the whole text if it has none."""
    return _ENDS_ANSWER.split(_OPENS_ANSWER.split(text)[-1])[0]


def code_blocks(text: str, strings_hide_fences: bool = True) -> Iterator[str]:
    """Yield each fenced block of Python, even one that the end of the reply cut off.

    With `strings_hide_fences`, a fence inside a triple-quoted string, such as a docstring, does not end its block.
    """
    fence, language, quote, lines = "", "", "", list[str]()
    for line in (*text.split("\n"), None):
        if not fence:
            if line and (opening := _opening(line)):
                fence, language, quote, lines = opening[1], opening[2].lower(), "", []
            continue
        for mark in TRIPLE_QUOTE.findall(line or "") if strings_hide_fences and language in _PYTHON else ():
            quote = mark if not quote else "" if mark == quote else quote
        if line is not None and (quote or not _closes(line, fence)):
            lines.append(line)
            continue
        if language in _PYTHON:
            last = (line or "").partition(fence)[0]
            yield textwrap.dedent("\n".join([*lines, last] if last.strip() else lines))
        fence = ""


def _opening(line: str) -> re.Match[str] | None:
    """Match an opening fence, which starts a line, or ends a line of prose if it names Python."""
    opening = _OPENING.match(line.lstrip())
    if opening is None and line.rstrip().endswith("```python"):
        return _OPENING.match("```python")
    return opening


def _closes(line: str, fence: str) -> bool:
    """A closing fence starts a line, or ends the last line of code."""
    if fence not in line:
        return False
    code, _, after = line.partition(fence)
    return not code.strip() or not (after.strip() or "#" in code)


def _is_comment(text: str, tag: re.Match[str]) -> bool:
    return bool(_COMMENT.search(text, max(tag.start() - 8, 0), tag.start()))
