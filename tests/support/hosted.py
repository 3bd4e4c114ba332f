"""Stand-ins for five hosted services, as scripts for the `endpoint` fixture, and a client for them.

Each refuses what the real one is reported to refuse, in the words and the shape that its users and its manual quote.
None was compared with the real service. Where a service's models differ, the stand-in is a strict one.
"""

import asyncio
import json

import httpx

from kernelgym.config import load_config
from tests.support.endpoint import chunk, completion, stream
from trainers.config import Config
from trainers.inference.base import ChatRequest
from trainers.inference.endpoint import EndpointPolicy

CONTEXT = 50_000  # characters stand in for tokens
CHAT = [{"role": "user", "content": "?"}]


def ask_all(endpoint, script, rounds, *overrides):
    """One policy answers each round's chats at once. Returns the completions in one list."""

    async def run():
        config = load_config(Config, overrides=[*endpoint.settings, *overrides])
        async with httpx.AsyncClient(trust_env=False) as http:
            policy, completions = EndpointPolicy(config.policy, http), []
            for chats in rounds:
                requests = [ChatRequest(chat, seed) for seed, chat in enumerate(chats)]
                completions += await policy.complete(requests, config.eval.top_p)
            return completions

    endpoint.script = script
    return asyncio.run(run())


def ask(endpoint, script, *overrides, chat=CHAT):
    return ask_all(endpoint, script, [[chat]], *overrides)[0]


class Service:
    """Answers `reply` to a request that `refusal` finds nothing wrong with."""

    max_output = 4096
    reasoning_field = None

    def __init__(self, reply="An answer."):
        self.reply = reply

    def __call__(self, body):
        limit = body.get("max_tokens", body.get("max_completion_tokens", 1))
        size = sum(len(message["content"]) for message in body["messages"])
        empty = next((at for at, message in enumerate(body["messages"]) if not message["content"].strip()), None)
        if error := self.refusal(body, limit, size, empty):
            return 400, error, {"Content-Type": "application/json"}
        thought = {self.reasoning_field: "Hm."} if self.reasoning_field else {}
        return stream(*self.events(thought)) if body.get("stream") else completion(self.reply, **thought)

    def events(self, thought):
        pieces = [chunk(content=self.reply[at : at + 7]) for at in range(0, len(self.reply), 7)]
        return [chunk(role="assistant", content=""), chunk(content=None, **thought), *pieces, chunk("stop"), "[DONE]"]


def error(message, param=None, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class OpenAI(Service):
    """A reasoning model."""

    def refusal(self, body, limit, size, empty):
        for name, advice in ("max_tokens", " Use 'max_completion_tokens' instead."), ("top_p", ""):
            if name in body:
                message = f"Unsupported parameter: '{name}' is not supported with this model.{advice}"
                return error(message, name, "unsupported_parameter")
        if body.get("temperature", 1) != 1:
            message = f"Unsupported value: 'temperature' does not support {body['temperature']} with this model."
            return error(f"{message} Only the default (1) value is supported.", "temperature", "unsupported_value")
        if limit > self.max_output:
            message = f"This model supports at most {self.max_output} completion tokens, whereas you provided {limit}."
            return error(f"max_tokens is too large: {limit}. {message}", "max_tokens", "invalid_value")
        if size > CONTEXT:
            message = f"Input tokens exceed the configured limit of {CONTEXT} tokens."
            return error(f"{message} Your messages resulted in {size} tokens.", "messages", "context_length_exceeded")
        return None


class UnverifiedOpenAI(OpenAI):
    def refusal(self, body, *rest):
        if body.get("stream"):
            return error("Your organization must be verified to stream this model.", "stream", "unsupported_value")
        return super().refusal(body, *rest)


class Anthropic(Service):
    def refusal(self, body, limit, size, empty):
        if "temperature" in body and "top_p" in body:
            return error("`temperature` and `top_p` cannot both be specified for this model. Please use only one.")
        if limit > self.max_output:
            message = "which is the maximum allowed number of output tokens for claude-opus-4-5-20251101"
            return error(f"max_tokens: {limit} > {self.max_output}, {message}")
        if empty is not None:
            message = "all messages must have non-empty content except for the optional final assistant message"
            return error(f"messages.{empty}: {message}")
        if size > CONTEXT:
            return error(f"prompt is too long: {size} tokens > {CONTEXT} maximum")
        if size + limit > CONTEXT:
            return error(f"input length and `max_tokens` exceed context limit: {size} + {limit} > {CONTEXT}")
        return None


class NewerAnthropic(Anthropic):
    """It takes no sampling parameters."""

    def refusal(self, body, *rest):
        name = next((name for name in ("temperature", "top_p") if body.get(name, 1) != 1), None)
        return super().refusal(body, *rest) or (name and error(f"`{name}` is deprecated for this model."))


class Gemini(Service):
    def refusal(self, body, limit, size, empty):
        message = None
        if unknown := [name for name in ("frequency_penalty", "seed") if name in body]:
            message = "\n".join(
                f'Invalid JSON payload received. Unknown name "{n}": Cannot find field.' for n in unknown
            )
        elif limit > self.max_output:
            message = f"Unable to submit request because it has a maxOutputTokens value of {limit} but the supported "
            message += f"range is from 1 (inclusive) to {self.max_output + 1} (exclusive)."
        elif empty is not None:
            message = f"* GenerateContentRequest.contents[{empty}].parts: contents.parts must not be empty.\n"
        elif size > CONTEXT:
            message = f"The input token count ({size}) exceeds the maximum number of tokens allowed ({CONTEXT})."
        return message and [{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}]

    def events(self, thought):
        return [chunk(role="assistant", content=self.reply[:3]), chunk("stop", content=self.reply[3:]), "[DONE]"]


class DeepSeek(Service):
    reasoning_field = "reasoning_content"

    def refusal(self, body, limit, size, empty):
        if limit > self.max_output:
            return error(f"Invalid max_tokens value, the valid range of max_tokens is [1, {self.max_output}]")
        if size + limit > CONTEXT:
            message = (
                f"However, you requested {size + limit} tokens ({size} in the messages, {limit} in the completion)."
            )
            return error(f"This model's maximum context length is {CONTEXT} tokens. {message}")
        return None

    def events(self, thought):
        return [b": keep-alive\n\n", *super().events(thought)]


class OpenRouter(Service):
    """In front of Anthropic, whose refusals it quotes."""

    reasoning_field = "reasoning"

    def refusal(self, body, limit, size, empty):
        if size + limit > CONTEXT:
            message = f"This endpoint's maximum context length is {CONTEXT} tokens."
            return {"error": {"code": 400, "message": f"{message} However, you requested about {size + limit} tokens."}}
        refused = Anthropic().refusal(body, limit, size, empty)
        metadata = {"raw": json.dumps(refused), "provider_name": "Anthropic"}
        return refused and {"error": {"code": 400, "message": "Provider returned error", "metadata": metadata}}

    def events(self, thought):
        *events, done = super().events(thought)
        comment, usage = b": OPENROUTER PROCESSING\n\n", {"choices": [], "usage": {"completion_tokens": 3}}
        return [comment, *events[:2], comment, *events[2:], usage, done]
