"""The body of a chat request, adapted to what the endpoint refuses.

Services give no list of the parameters that a model takes, and their error codes differ. The wording of a refusal is
all there is to go by, and it only ever changes the next request.
"""

import json
import re
from typing import Any

from trainers.chat import without_thinking
from trainers.config import PolicyConfig
from trainers.inference.base import ChatRequest
from trainers.types import Message

PLACEHOLDER = "(empty)"
_REASONING = "reasoning_content"
MAX_LIMIT_CHANGES = 3  # a gateway may pass requests to providers with different limits
# The parameters that a request can do without, and how a refusal names them.
_OPTIONAL = {"seed": "seed", "top_p": "top_?p", "temperature": "temperature", "stream": "stream(ing)?"}
# How a refusal states the longest reply, and what to subtract from its number.
_LIMITS = {
    r"supports at most (\d+) completion tokens": 0,  # OpenAI
    r"(\d+), which is the maximum allowed number of output tokens": 0,  # Anthropic
    r"range of max_tokens [a-z ]+\[1, (\d+)\]": 0,  # DeepSeek
    r"maxOutputTokens .* to (\d+) \(exclusive\)": 1,  # Gemini
}


class RequestBuilder:
    """Builds the requests to one endpoint, and remembers its refusals. It never changes `policy.api.body`."""

    def __init__(self, config: PolicyConfig) -> None:
        self._config = config
        self._dropped: set[str] = set()
        self._limit_name, self._returns_reasoning = "max_tokens", True
        self._limits = [config.max_reply_tokens]
        self._user_sets_limit = bool({"max_tokens", "max_completion_tokens"} & config.api.body.keys())

    def build(self, request: ChatRequest, top_p: float) -> dict[str, Any]:
        ours = {
            "model": self._config.model,
            "messages": list(map(self._as_sent, request.messages)),
            "tools": list(request.tools) or None,
            self._limit_name: None if self._user_sets_limit else self._limits[-1],
            "temperature": self._config.temperature,
            "top_p": top_p,
            "seed": request.seed % 2**31,
            "stream": True,  # gateways drop a connection that stays idle while the model thinks
        }
        body = ours | dict.fromkeys(self._dropped) | self._config.api.body
        return {name: value for name, value in body.items() if value is not None}

    def adapt(self, sent: dict[str, Any], refusal: str) -> str | None:
        """Change one parameter that `refusal` names, and describe the change. None if there is nothing to change.

        No change is ever undone and there are only a few, so sending again after each one comes to an end.
        """
        return self._adapt_limit(refusal) or self._drop_reasoning(sent, refusal) or self._drop(sent, refusal)

    def named_user_fields(self, refusal: str) -> list[str]:
        """Return the fields of `policy.api.body` that `refusal` names."""
        return [name for name, value in self._config.api.body.items() if value is not None and _names(refusal, name)]

    def _as_sent(self, message: Message) -> Message:
        """Leave out earlier thinking, which some services refuse. Others need back the thinking that led to a call."""
        (sent,) = without_thinking([message])
        if not (calls := message.get("tool_calls")):
            sent = {key: value for key, value in sent.items() if key != "name" or message["role"] != "tool"}
            # Several services refuse an empty message, and cut-off thinking leaves one.
            return sent if sent["content"].strip() else sent | {"content": PLACEHOLDER}
        functions = (call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls)
        sent["tool_calls"] = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
        if self._returns_reasoning and _REASONING in message:
            sent[_REASONING] = message[_REASONING]
        return sent | {"content": sent["content"] or None}

    def _drop_reasoning(self, sent: dict[str, Any], refusal: str) -> str | None:
        if not (_names(refusal, _REASONING) and any(_REASONING in message for message in sent["messages"])):
            return None
        self._returns_reasoning = False
        return f"Requests leave out the {_REASONING} of earlier tool calls"

    def _adapt_limit(self, refusal: str) -> str | None:
        """Lower or rename the limit on a reply's length. It is never left out, since it bounds what a run costs."""
        if self._user_sets_limit:
            return None
        for pattern, less in _LIMITS.items():
            stated = int(found[1]) - less if (found := re.search(pattern, refusal)) else 0
            if 0 < stated < self._limits[-1] and len(self._limits) <= MAX_LIMIT_CHANGES:
                self._limits.append(stated)
                return f"Replies are limited to {stated} tokens, which is below policy.max_reply_tokens"
        if self._limit_name == "max_tokens" and _names(refusal, "max_completion_tokens"):
            self._limit_name = "max_completion_tokens"
            return "Requests have max_completion_tokens in place of max_tokens"
        return None

    def _drop(self, sent: dict[str, Any], refusal: str) -> str | None:
        named = [name for name in _OPTIONAL if name in sent and name not in self._config.api.body]
        named = [name for name in named if _names(refusal, name)]
        if not named:
            return None
        # Where only one of temperature and top_p may stay, leaving out one that is 1 does not change the sampling.
        name = next((name for name in named if name in ("temperature", "top_p") and sent[name] == 1), named[0])
        self._dropped.add(name)
        return f"Requests leave out {name}, so the service's own default applies"


def _names(refusal: str, name: str) -> bool:
    return bool(re.search(rf"\b{_OPTIONAL.get(name, re.escape(name))}\b", refusal, re.IGNORECASE))
