"""Sampling from vLLM servers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from trainers.chat import ChatFormat
from trainers.cluster.machines import Machines
from trainers.config import Config
from trainers.inference.base import ChatCompletion, ChatRequest, Completion, Request
from trainers.inference.tokens import TokenPolicy
from trainers.inference.vllm_fleet import Fleet
from trainers.run.concurrency import gather_or_cancel

_MEMORY = ("weights", "kv_cache")  # vLLM's tags for what a server gives up when it sleeps


class VllmEngine:
    """Spreads requests over a fleet of vLLM servers, which sleep while others use their GPUs."""

    def __init__(self, chat: ChatFormat, config: Config, machines: Machines) -> None:
        self.fleet, self._machines = Fleet(chat, config, machines), machines
        self._asleep: Sequence[str] = ()

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        await self.wake()
        runs = groupby(requests, lambda request: request.episode)
        calls = [self.fleet.request(episode, "generate", list(own), top_p) for episode, own in runs]
        return list(chain.from_iterable(await gather_or_cancel(calls)))

    async def reply(self, chats: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        await self.wake()
        return await gather_or_cancel(self.fleet.request(chat.episode, "reply", chat, top_p) for chat in chats)

    async def sleep(self) -> None:
        """If our servers share their GPUs, move their weights to the host and drop their caches."""
        await self.fleet.hold()
        if self._machines.gpus.vllm_memory and self.fleet.is_ours and not self._asleep:
            await self.fleet.on_each(lambda server: server.post("/sleep?level=1"))
            self._asleep = _MEMORY
            await self.fleet.hold()  # one that was lost just now keeps its GPU until it has been stopped

    async def wake(self, weights_only: bool = False) -> None:
        if tags := [tag for tag in self._asleep if tag == "weights" or not weights_only]:
            self._asleep = [tag for tag in self._asleep if tag not in tags]  # a server holds requests until it is awake
            await self.fleet.on_each(lambda server: server.post("/wake_up?" + "&".join(f"tags={tag}" for tag in tags)))

    def take_busy_seconds(self) -> float:
        """Return how long a server had requests since the last call, as a mean over the servers."""
        return sum(server.take_busy_seconds() for server in self.fleet.live.values()) / self.fleet.size

    def close(self) -> None:
        self.fleet.close()


@dataclass(frozen=True)
class VllmPolicy(TokenPolicy):
    """A policy whose chats are tokenised beside the servers, and not in this process."""

    engine: VllmEngine

    async def complete(self, chats: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        return await self.engine.reply(chats, top_p)
