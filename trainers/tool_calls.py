"""Reading a local model's tool calls with the parser of transformers, and the messages that carry calls and results."""

import json
from collections.abc import Sequence
from typing import Any

from kernelgym.errors import UserError
from trainers.types import Chat, Message, Tools

_PROBE_TOOL = {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
_REMEDY = "Set policy.chat_template=chatml, which can, and teach it in a cold start."


def show_probe(tokenizer: Any) -> str:
    """Return what the template shows between a call's name and its result, or raise a `UserError` if it cannot."""
    call = {"id": "call00000", "type": "function", "function": {"name": "probe", "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [{"role": "user", "content": "the question"}, reply, *answers(reply, ["the result"])]
    try:
        text = tokenizer.apply_chat_template(chat, [{"type": "function", "function": _PROBE_TOOL}], tokenize=False)
    except Exception as error:  # noqa: BLE001 - a template may raise anything
        raise UserError(f"The chat template cannot show tool calls: {error}. {_REMEDY}") from None
    if not ("probe" in text and "the result" in text):
        raise UserError(f"The chat template does not show tool calls and their results. {_REMEDY}")
    return str(text[: text.rindex("the result")].rpartition("the question")[2].partition("probe")[2])


def add_parser(tokenizer: Any, template: str) -> None:
    """Make sure that the tokenizer can read tool calls. `template` is its chat template as it was published."""
    if tokenizer.response_template:
        return

    from trl.chat_template_utils import add_response_schema  # takes seconds to import

    ours, tokenizer.chat_template = tokenizer.chat_template, template  # TRL knows a template by its exact text
    try:
        add_response_schema(tokenizer)
    except ValueError:
        raise UserError(
            "The tokenizer has no response_template, and TRL has none for its chat template, so tool calls cannot be "
            f"read. {_REMEDY}"
        ) from None
    finally:
        tokenizer.chat_template = ours


def parse_reply(tokenizer: Any, prompt_ids: Sequence[int], reply_ids: Sequence[int], tools: Tools) -> Message | None:
    """Return a whole reply as a message, or None if it has a call that cannot be read."""
    try:
        parsed = tokenizer.parse_response(list(reply_ids), prefix=list(prompt_ids), tools=list(tools))
        message: Message = storable(parsed)
        for call in message.get("tool_calls") or ():
            function = call["function"]
            call["function"] = {"name": function["name"], "arguments": function.get("arguments") or {}}
            if not (function["name"] and isinstance(function["name"], str)):
                return None
    except Exception:  # noqa: BLE001 - the parser has no error type of its own, and the text is the model's
        return None
    content = (message.get("content") or "").removesuffix(tokenizer.decode(reply_ids[-1:])).strip()
    return message | {"role": "assistant", "content": content}


def storable(value: Any) -> Any:
    """Replace halves of characters, which JSON can spell but no tokenizer takes."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def for_history(message: Message, number: int) -> Message:
    """Give each call an id, and arguments that any template can show. `number` is unique within the episode."""
    calls = [
        call | {"id": call.get("id") or f"c{number:04d}{place:04d}", "function": _with_mapping(call["function"])}
        for place, call in enumerate(message.get("tool_calls") or ())
    ]
    return message | {"tool_calls": calls} if calls else message


def answers(message: Message, results: Sequence[str]) -> Chat:
    """Return the messages that answer a reply: one for each of its tool calls, or else one from the user."""
    if not (calls := message.get("tool_calls")):
        return [{"role": "user", "content": text} for text in results]
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": text}
        for call, text in zip(calls, results, strict=True)
    ]


def _with_mapping(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments")
    try:
        arguments = storable(json.loads(arguments, strict=False)) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    return function | {"arguments": arguments if isinstance(arguments, dict) else {}}
