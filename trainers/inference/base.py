"""The interfaces that rollouts sample through."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainers.types import Chat, StopReason


@dataclass(frozen=True)
class ChatRequest:
    messages: Chat
    seed: int
    episode: int = 0  # its turns go to one server, whose cache holds the earlier ones


@dataclass(frozen=True)
class ChatCompletion:
    text: str
    stop: StopReason
    prompt_ids: Sequence[int] = ()
    reply_ids: Sequence[int] = ()
    logprobs: Sequence[float] = ()


class Policy(Protocol):
    def fits(self, messages: Chat, whole_reply: bool = False) -> bool:
        """False if it is known that the context has no room for a reply, or none for one of full length."""

    async def complete(self, requests: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        """None where there was no room."""

    async def offload(self) -> None:
        """Free the GPU, if kernels are to be timed on it, until the next `answer`."""


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    max_tokens: int
    seed: int
    episode: int = 0


@dataclass(frozen=True)
class Completion:
    ids: list[int]  # with the stop token, if one was drawn
    logprobs: list[float]  # after temperature and top-p
    finished: bool  # False if it ran into `max_tokens`


class Engine(Protocol):
    """Token ids in, token ids and their log-probabilities out."""

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]: ...

    async def sleep(self) -> None:
        """Free GPU memory until it is next needed."""

    def close(self) -> None: ...
