"""Sampling from vLLM servers: those that the config names, or our own."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.gpu_plan import GpuPlan
from trainers.policies.base import Completion, Request
from trainers.policies.vllm_client import VllmClient
from trainers.policies.vllm_server import VllmServer, free_ports, server_arguments
from trainers.stopping import together

MAX_IN_FLIGHT = 512  # each holds a socket, and a process may often have only 1,024


class VllmFleet:
    def __init__(self, chat: ChatFormat, config: PolicyConfig, gpus: GpuPlan, run: Path) -> None:
        self._chat, self._config, self._gpus, self._run = chat, config, gpus, run
        self._servers: list[VllmServer] = []
        self.clients = [VllmClient(url, config) for url in config.vllm.urls]
        self._adapter: str | None = None  # the name that requests ask for
        self._asleep = False
        self._room: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def start(self, model: str) -> None:
        config, groups = self._config, self._gpus.serve or ((),)
        for number, (gpus, port) in enumerate(zip(groups, free_ports(len(groups)), strict=True)):
            arguments = server_arguments(model, self._chat.context, config, len(gpus), self._gpus.vllm_memory)
            log = self._run / f"vllm{f'-{number}' * bool(number)}.log"
            self._servers.append(VllmServer(arguments, port, gpus, config, log))
        await together(server.wait_until_ready(config.vllm.timeout) for server in self._servers)
        self.clients = [VllmClient(server.url, config, server.last_words) for server in self._servers]

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        await self._wake()
        loop = asyncio.get_running_loop()
        self._room = {loop: self._room.get(loop) or asyncio.Semaphore(MAX_IN_FLIGHT)}

        async def complete(request: Request) -> Completion:
            async with self._room[loop]:
                client = self.clients[request.episode % len(self.clients)]
                return await client.complete(request, top_p, self._chat.stop_ids, self._adapter)

        return await together(map(complete, requests))

    async def sleep(self) -> None:
        """Level 1 moves the weights to the host and drops the cache."""
        if self._gpus.vllm_memory and self._servers and not self._asleep:
            await together(client.post("/sleep?level=1") for client in self.clients)
            self._asleep = True

    def close(self) -> None:
        for server in self._servers:
            server.close()

    async def _wake(self) -> None:
        if self._asleep:
            self._asleep = False  # a server holds requests that come before it is awake
            await together(client.post("/wake_up") for client in self.clients)
