"""The two interfaces for sampling. A `Policy` works on chats, and an `Engine` on token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainers.types import Chat, Message, StopReason, Tools


@dataclass(frozen=True)
class ChatRequest:
    """A chat that needs the policy's next reply."""

    messages: Chat
    seed: int
    episode: int = 0  # its turns go to one server, whose cache holds the earlier ones
    tools: Tools = ()
    earlier_ids: Sequence[int] = ()  # the prompt and the reply of the episode's last turn


@dataclass(frozen=True)
class ChatCompletion:
    """The policy's reply to a chat. An endpoint gives no token ids or log-probabilities."""

    text: str
    stop: StopReason
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    message: Message | None = None  # with tools, the reply and its calls. None if it is cut off or cannot be read
    tokens: int | None = None  # in the reply, if an endpoint says


class Policy(Protocol):
    """Anything that replies to chats: a local model or a hosted endpoint."""

    def fits(self, messages: Chat, whole_reply: bool = False, tools: Tools = ()) -> bool:
        """Return False if the context is known to have no room for a reply, or with `whole_reply` for a longest one."""

    async def complete(self, requests: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        """Return a reply to each chat, or None where the context has no room for one."""

    async def offload(self) -> None:
        """Free the GPU until the next `complete`, if kernels are timed on it."""


@dataclass(frozen=True)
class Request:
    """A prompt's token ids, and how to sample its continuation."""

    prompt_ids: list[int]
    max_tokens: int
    seed: int
    episode: int = 0


@dataclass(frozen=True)
class Completion:
    """The token ids that an engine sampled."""

    ids: list[int]  # with the stop token, if one was drawn
    logprobs: list[float]  # after temperature and top-p
    finished: bool  # False if it ran into `max_tokens`


class Engine(Protocol):
    """A sampler that takes token ids, and returns token ids with their log-probabilities."""

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]: ...
