"""Text from models and data sets, made safe for a terminal."""

import difflib
import re

_CONTROLS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HINT = "Hint: "


def strip_controls(text: str) -> str:
    """Remove escape codes, which could rewrite a terminal, and replace lone surrogates, which UTF-8 cannot hold."""
    return _CONTROLS.sub("", text).encode(errors="replace").decode()


def printable(text: str, keep: str = "") -> str:
    """Spell out unprintable characters, as in `\\x1b`, except those in `keep`. Accented letters stay."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def with_hint(text: str, hint: str | None) -> str:
    """Add advice to feedback, on a line of its own that a short prompt can leave out."""
    return f"{text}\n{HINT}{hint}" if hint else text


def without_hints(text: str) -> str:
    return "\n".join(line for line in text.split("\n") if not line.startswith(HINT))


def code_diff(before: str, after: str, context: int = 3) -> str:
    """A unified diff without its two lines of file names."""
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=context)
    return "\n".join(list(lines)[2:])
