"""Reads an endpoint's response, streamed or not, into a whole reply.

The messages of the errors here have the service's words, so they may quote the key.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx
from httpx_sse import EventSource

from kernelgym.grader.markup import END_THINK, THINK
from trainers.inference.base import ChatCompletion
from trainers.tool_calls import storable
from trainers.types import StopReason

EVENT_STREAM = "text/event-stream"
# Values of `finish_reason`. Any other, such as `length` or `content_filter`, means that the reply was cut off.
_FINISHED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")
_FAILED = ("error", "abort", "aborted", "insufficient_system_resource")


class BrokenResponse(Exception):
    """The response holds neither a whole reply nor an error."""


class ServiceError(Exception):
    """The service reports an error."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code  # the HTTP status, or the one that an error inside a 200 gives itself


async def read_response(response: httpx.Response, on_text: Callable[[], None]) -> ChatCompletion:
    """Read the reply in `response`. `on_text` is called whenever a stream adds to it."""
    if response.is_success and EVENT_STREAM in response.headers.get("Content-Type", ""):
        return await _read_stream(response, on_text)
    content = await response.aread()
    if not response.is_success:
        raise ServiceError(_error_text(response.text), response.status_code)
    if content.lstrip().startswith((b"data:", b"event:", b":")):  # a stream that does not say so
        return await _read_stream(httpx.Response(200, headers={"Content-Type": EVENT_STREAM}, content=content), on_text)
    reply = _Reply()
    reply.add(response.text, streamed=False)
    return reply.answer()


async def _read_stream(response: httpx.Response, on_text: Callable[[], None]) -> ChatCompletion:
    reply = _Reply()
    async with aclosing(EventSource(response).aiter_sse()) as events:
        async for event in events:
            data = event.data.strip()
            if data == "[DONE]":
                break
            if data and event.event != "ping" and reply.add(data, streamed=True):
                on_text()
    if not reply.finish_reason:  # a gateway may send [DONE] after it has lost its provider
        raise BrokenResponse("the stream ended with no finish_reason. If all do, set policy.api.body.stream=false")
    return reply.answer()


@dataclass
class _Reply:
    """The parts of a reply that have arrived."""

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str = ""
    tokens: int | None = None

    def add(self, data: str, streamed: bool) -> bool:
        """Take in a chunk of a stream, or a whole completion. True if it had any text."""
        try:
            chunk = json.loads(data)
            self._raise_error_in(chunk)
            if type(tokens := (chunk.get("usage") or {}).get("completion_tokens")) is int:
                self.tokens = tokens or None
            if not streamed:
                return self._add_choice(chunk["choices"][0], chunk["choices"][0]["message"])
            # A chunk that reports usage has no choice.
            choice: dict[str, Any] = next((one for one in chunk.get("choices") or () if not one.get("index")), {})
            return self._add_choice(choice, choice.get("delta") or choice.get("message") or {})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BrokenResponse(f"the answer is no chat completion: {data}") from None

    def answer(self) -> ChatCompletion:
        text, reasoning = "".join(self.content), "".join(self.reasoning).strip()
        stop = StopReason.END if self.finish_reason in ("", *_FINISHED) else StopReason.LENGTH
        calls = [{key: value for key, value in call.items() if key != "index"} for call in self.calls]
        message = {"role": "assistant", "content": text, "tool_calls": calls}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        if reasoning:
            unfinished = stop is StopReason.LENGTH and not text.strip()
            text = f"{THINK}\n{reasoning}" + ("" if unfinished else f"\n{END_THINK}\n\n{text.lstrip()}")
        text += "".join(f"\n{call['function']['name']}({call['function']['arguments']})" for call in calls)
        readable = stop is StopReason.END and all(call["function"]["name"] for call in calls)
        return ChatCompletion(text, stop, message=storable(message) if readable else None, tokens=self.tokens)

    def _raise_error_in(self, chunk: Any) -> None:
        """Raise an error that the body reports, as a service must after it has sent a 200. Gemini's is in a list."""
        chunk = chunk[0] if isinstance(chunk, list) else chunk
        for holder in (chunk, *(chunk.get("choices") or ())):
            if error := holder.get("error"):
                code = error.get("code") if isinstance(error, dict) else None
                accepted = self.content or self.reasoning  # so the request's parameters were not at fault
                raise ServiceError(_error_text(error), code if isinstance(code, int) and not accepted else None)

    def _add_choice(self, choice: dict[str, Any], message: dict[str, Any]) -> bool:
        reason = (choice.get("finish_reason") or "").lower()
        if reason in _FAILED:
            raise BrokenResponse(f"the reply ended with '{reason}'")
        if reason and self.finish_reason in ("", *_FINISHED):  # a later `stop` does not undo a cut-off
            self.finish_reason = reason
        text = message.get("content") or ""
        text = text if isinstance(text, str) else "".join(part.get("text", "") for part in text)
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        reasoning = reasoning if isinstance(reasoning, str) else ""
        if text:
            self.content.append(text)
        if reasoning:
            self.reasoning.append(reasoning)
        for part in message.get("tool_calls") or ():
            self._add_call(part)
        return bool(text or reasoning or message.get("tool_calls"))

    def _add_call(self, part: dict[str, Any]) -> None:
        """Take in a tool call or a piece of one. Fields that we do not know are kept, for the service to get back."""
        part, function = (
            {key: value for key, value in part.items() if value not in (None, "")},
            part.get("function") or {},
        )
        # Some services give every call the index 0, or none, so a new id starts a new call too.
        same = (
            call
            for call in reversed(self.calls)
            if call.get("index") == part.get("index") and part.get("id", call.get("id")) == call.get("id")
        )
        call = next(same, None)
        if call is None or (function.get("name") and call["function"]["name"] and "index" not in part):
            self.calls.append(call := {"type": "function", "function": {"name": "", "arguments": ""}})
        arguments = function.get("arguments") or ""
        arguments = call["function"]["arguments"] + (arguments if isinstance(arguments, str) else json.dumps(arguments))
        name = call["function"]["name"] or str(function.get("name") or "")
        call |= part | {"function": {"name": name, "arguments": arguments}}


def _error_text(error: Any) -> str:
    """Join the strings in an error's body, whatever its shape."""
    return " | ".join(dict.fromkeys(_strings(error)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):  # OpenRouter quotes its provider's JSON inside its own
            value = json.loads(value)
    if isinstance(value, dict):  # a validation error repeats the request as `input`
        value = [item for key, item in value.items() if key != "input"]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str) and value.strip():
        yield value.strip()
