"""Reading and checking cold-start chats from JSON Lines, Parquet or the Hub, in our format or Dr. Kernel's."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelgym.errors import UserError
from kernelgym.files import read_records
from kernelgym.tasks import Task
from kernelgym.tasks.tables import hub_rows, parquet_rows
from trainers.chat import ChatFormat
from trainers.tool_calls import for_history
from trainers.types import SftExample

log = logging.getLogger(__name__)
HUB = "hf:"
_ROLES = ("system", "user", "assistant", "tool")


def read_examples(source: str) -> list[SftExample]:
    path = Path(source).expanduser()
    records: Iterable[tuple[str, Any]]
    if source.startswith(HUB) and not path.exists():
        name, _, split = source.removeprefix(HUB).partition(":hf_split=")
        records = hub_rows(name, None, split)
    elif path.suffix.lower() == ".parquet":
        records = parquet_rows(path)
    else:
        records = read_records(path, "cold-start data (sft.data)")
    if not (examples := [_example(where, record) for where, record in records]):
        raise UserError(f"The cold-start data {source} holds no chats.")
    return examples


def without_held_out(examples: Sequence[SftExample], held_out: Sequence[Task]) -> list[SftExample]:
    """Leave out exported chats about the tasks that the run evaluates on."""
    hashes = {task.hash for task in held_out}
    if not (kept := [example for example in examples if example.task_hash not in hashes]):
        raise UserError("Every chat in sft.data is about a task that is held out for evaluation.")
    if len(kept) < len(examples):
        log.warning("Left out %d cold-start chats about tasks that are held out.", len(examples) - len(kept))
    return kept


def may_render_differently(example: SftExample) -> bool:
    """Return whether the example gives the chat template any option or field that a rollout does not."""
    return (
        bool(example.tools)
        or example.enable_thinking is not None
        or any(len(message) > 2 for message in example.messages)
    )


def check_rendering(examples: Iterable[SftExample], chat: ChatFormat) -> None:
    """Refuse a chat whose tokens would differ from those of a rollout with the same messages."""
    for example in examples:
        last = max(at for at, message in enumerate(example.messages) if message["role"] == "assistant")
        given, tools = example.messages[:last], example.tools
        plain = given if tools else [{"role": message["role"], "content": message["content"]} for message in given]
        ours, theirs = chat.prompt(plain, None, tools), chat.prompt(given, example.enable_thinking, tools)
        if ours == theirs:
            continue
        if chat.prompt(given, None, tools) == ours:
            flag = json.dumps(example.enable_thinking)
            cause = f"it has enable_thinking={flag}. Set policy.chat_template=chatml or policy.enable_thinking={flag}"
        else:
            cause = "its messages have more fields than 'role' and 'content'. Put what they say in 'content'"
            cause += ", or list the chat's 'tools'"
        at = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071
        raise UserError(
            f"{example.where}: the chat template would show {theirs[at : at + 40]!r} in the cold start where RL shows "
            f"{ours[at : at + 40]!r}, since {cause}."
        )


def _example(where: str, record: Any) -> SftExample:
    messages = record.get("messages") if isinstance(record, dict) else None
    if isinstance(record, dict) and "turns" in record and not messages:
        raise UserError(f"{where}: this is an episode. `kernelgym export RUN` turns those into chats.")
    messages = _unquoted(messages)
    if tools := _tools(where, record, messages):
        messages = [_with_calls(where, message, number) for number, message in enumerate(messages)]
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise UserError(f"{where}: expected an object whose 'messages' each have a 'role' and a 'content' as text.")
    if odd := {message["role"] for message in messages}.difference(_ROLES):
        raise UserError(f"{where}: the role '{min(odd)}' is not system, user, assistant or tool.")
    context_only = frozenset(at for at, message in enumerate(messages) if message.get("weight") in (0, "0"))
    if not any(at and at not in context_only and m["role"] == "assistant" for at, m in enumerate(messages)):
        raise UserError(f"{where}: the chat has no assistant reply to learn from.")
    if (thinking := record.get("enable_thinking")) not in (None, True, False):
        raise UserError(f"{where}: 'enable_thinking' must be true or false, but is {thinking!r}.")
    chat = [{key: value for key, value in m.items() if key != "weight" and value is not None} for m in messages]
    task_hash = record["task_hash"] if isinstance(record.get("task_hash"), str) else None
    return SftExample(chat, context_only, None if thinking is None else bool(thinking), where, task_hash, tools)


def _tools(where: str, record: Any, messages: Any) -> list[dict[str, Any]]:
    """Return a chat's tools if it calls any, or was exported with them. Other chats may have a column of that name."""
    if not isinstance(messages, list):
        return []
    if not (record.get("task_hash") or any(isinstance(one, dict) and one.get("tool_calls") for one in messages)):
        return []
    tools = _present(_unquoted(record.get("tools"))) or []
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError(f"{where}: 'tools' must be a list of the tools' JSON schemas.")
    return tools


def _with_calls(where: str, message: Any, number: int) -> Any:
    """Read a message's tool calls as an OpenAI-compatible endpoint or transformers writes them."""
    if not (isinstance(message, dict) and message.get("tool_calls")):
        return message
    calls = _present(_unquoted(message["tool_calls"]))
    try:
        if not all(isinstance(call["function"]["name"], str) for call in calls):
            raise TypeError
    except (KeyError, TypeError):
        raise UserError(f"{where}: each of 'tool_calls' must have a 'function' with a 'name'.") from None
    return for_history(message | {"content": message.get("content") or "", "tool_calls": calls}, number)


def _unquoted(value: Any) -> Any:
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _present(value: Any) -> Any:
    """Drop the null fields with which Parquet gives every row the same keys."""
    if isinstance(value, dict):
        return {key: _present(item) for key, item in value.items() if item is not None}
    return list(map(_present, value)) if isinstance(value, list) else value
