"""Where the package's own data files are, and how to read a user's text and JSON files."""

import codecs
import json
from pathlib import Path
from typing import Any

from kernelgym.errors import UserError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries data/ and configs/ inside the package; in a checkout they sit beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent
DATA = _ROOT / "data"
CONFIGS = _ROOT / "configs"
EXAMPLE_TASK = DATA / "examples" / "task.py"


def read_text(path: Path, what: str) -> str:
    """Read a UTF-8 or UTF-16 file and normalise its text. `what` names the file's role in error messages."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"The {what} {path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    return normalise_text(text)


def normalise_text(text: str) -> str:
    """Drop a byte-order mark, and turn every line end into `\\n`."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_records(path: Path, what: str) -> list[tuple[str, Any]]:
    """Read a JSON list or JSON Lines. Each item is paired with its location, such as "a.jsonl, line 3"."""
    text = read_text(path, what)
    line = 0
    try:
        if text.lstrip().startswith("["):
            return [(f"{path}, entry {number}", item) for number, item in enumerate(json.loads(text), 1)]
        records = []
        for line, content in enumerate(text.split("\n")):
            if content.strip():
                records.append((f"{path}, line {line + 1}", json.loads(content)))
        return records
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {line + error.lineno}: not a JSON list or JSON Lines: {error.msg}.") from None
