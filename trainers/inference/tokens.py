"""Turning an engine, which works on token ids, into a policy, which works on chats."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from trainers.chat import ChatFormat, open_thinking
from trainers.config import PolicyConfig
from trainers.inference.base import ChatCompletion, ChatRequest, Completion, Engine, Request
from trainers.types import Chat, StopReason, Tools, as_floats, as_ids

OPENING_TOKENS = 16  # at a prompt's end: enough to spell `<think>` and the space after it


@dataclass(frozen=True)
class TokenPolicy:
    """A policy that applies the chat template, limits each reply to the room in the context, and calls an engine."""

    engine: Engine
    chat: ChatFormat
    max_reply_tokens: int
    sleep: Callable[[], Awaitable[None]] | None = None  # frees the engine's GPU, if kernels are timed on it too

    def cohort(self, config: PolicyConfig) -> int | None:
        """Return how many episodes should take each turn together, or None for all of them."""
        return None if self.sleep else 1 if config.engine == "vllm" else config.batch_size

    def fits(self, messages: Chat, whole_reply: bool = False, tools: Tools = ()) -> bool:
        room = self.chat.context - len(self.chat.prompt_ids(messages, tools))
        return room >= (self.max_reply_tokens if whole_reply else 1)

    async def complete(self, chats: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        requests: list[Request | None] = []
        for prompt, alike in groupby(chats, lambda chat: (chat.messages, chat.tools, chat.earlier_ids)):
            prompt_ids = self.chat.prompt_ids(*prompt)  # once for all of a group's first turns
            room = min(self.chat.context - len(prompt_ids), self.max_reply_tokens)
            requests += (Request(prompt_ids, room, chat.seed, chat.episode) if room > 0 else None for chat in alike)
        completions = iter(await self.engine.generate(list(filter(None, requests)), top_p))
        pairs = zip(requests, chats, strict=True)
        return [self._decode(request, next(completions), chat.tools) if request else None for request, chat in pairs]

    async def offload(self) -> None:
        if self.sleep:
            await self.sleep()

    def _decode(self, request: Request, completion: Completion, tools: Tools) -> ChatCompletion:
        limit = StopReason.LENGTH if request.max_tokens == self.max_reply_tokens else StopReason.CONTEXT
        text, stop = self.chat.reply_text(completion.ids), StopReason.END if completion.finished else limit
        # A template may have opened the thinking. Without its tag, a draft in a reply that was cut off would be graded.
        text = open_thinking(self.chat.tokenizer.decode(request.prompt_ids[-OPENING_TOKENS:])) + text
        readable = tools and completion.finished
        message = self.chat.read_calls(request.prompt_ids, completion.ids, tools) if readable else None
        sampled = as_ids(request.prompt_ids), as_ids(completion.ids), as_floats(completion.logprobs)
        return ChatCompletion(text, stop, *sampled, message)
