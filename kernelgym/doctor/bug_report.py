"""Writes the file to attach to a bug report when one of the doctor's checks fails."""

import getpass
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kernelgym.config import GradingConfig
from kernelgym.doctor.findings import Finding

FILE = Path("kernelgym-doctor.txt")
MAX_LOG_CHARS = 50_000
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|COOKIE", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"(?<=://)[^/\s@]+(?=@)|\b(?:hf_|sk-|ghp_)[\w-]{16,}|(?<=Bearer )\S+")
_SHORTEST_SECRET = 6


def write(config: GradingConfig, findings: Sequence[tuple[str, Finding]]) -> str:
    """Write the report, and return the sentence that tells the user about it."""
    parts = [f"# config\n{config.model_dump_json()}"]
    parts += [f"# {name}: {f.result}\n{f.found}\n{redacted(f.log)[-MAX_LOG_CHARS:]}".strip() for name, f in findings]
    try:
        FILE.write_text(redacted("\n\n".join(parts)) + "\n", encoding="utf-8", errors="replace")
    except OSError as error:
        return f"{FILE} could not be written here: {error.strerror}."
    return f"Attach {FILE} to a bug report."


def redacted(text: str) -> str:
    """Remove keys, the home folder, and the names of the user and the machine from a text."""
    secrets = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted((value for value in secrets if len(value) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    text = _SECRET_TEXT.sub("[secret]", text)
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        text = text.replace(f"{Path.home()}/", "~/") if Path.home().name else text
        for name in filter(None, (socket.gethostname(), getpass.getuser())):
            text = re.sub(rf"\b{re.escape(name)}\b", "[name]", text)
    return text
