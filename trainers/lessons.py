"""Cold-start chats from JSON Lines, Parquet or the Hub: ours from `kernelgym export`, or Dr. Kernel's."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelgym.errors import UserError
from kernelgym.files import read_records
from kernelgym.tasks.tables import hub_rows, parquet_rows
from trainers.records import Lesson

HUB = "hf:"
_ROLES = ("system", "user", "assistant", "tool")


def read_lessons(source: str) -> list[Lesson]:
    path = Path(source).expanduser()
    records: Iterable[tuple[str, Any]]
    if source.startswith(HUB) and not path.exists():
        name, _, split = source.removeprefix(HUB).partition(":hf_split=")
        records = hub_rows(name, None, split)
    elif path.suffix.lower() == ".parquet":
        records = parquet_rows(path)
    else:
        records = read_records(path, "cold-start data (sft.data)")
    if not (lessons := [_lesson(where, record) for where, record in records]):
        raise UserError(f"The cold-start data {source} holds no chats.")
    return lessons


def _lesson(where: str, record: Any) -> Lesson:
    messages = record.get("messages") if isinstance(record, dict) else None
    if isinstance(record, dict) and "turns" in record and not messages:
        raise UserError(f"{where}: this is an episode. `kernelgym export RUN` turns those into chats.")
    if isinstance(messages, str):
        with suppress(ValueError):
            messages = json.loads(messages)
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise UserError(f"{where}: expected an object whose 'messages' each have a 'role' and a 'content' as text.")
    if odd := {message["role"] for message in messages}.difference(_ROLES):
        raise UserError(f"{where}: the role '{min(odd)}' is not system, user, assistant or tool.")
    unlearned = frozenset(at for at, message in enumerate(messages) if message.get("weight") == 0)
    if not any(at and at not in unlearned and m["role"] == "assistant" for at, m in enumerate(messages)):
        raise UserError(f"{where}: the chat has no assistant reply to learn from.")
    if (thinking := record.get("enable_thinking")) not in (None, True, False):
        raise UserError(f"{where}: 'enable_thinking' must be true or false, but is {thinking!r}.")
    chat = [{key: value for key, value in m.items() if key != "weight" and value is not None} for m in messages]
    return Lesson(chat, unlearned, None if thinking is None else bool(thinking))
