"""Sampling from vLLM servers."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.inference.base import Completion, Request
from trainers.inference.vllm_client import VllmClient
from trainers.inference.vllm_server import VllmServer, free_ports, server_arguments
from trainers.launch.placement import GpuPlan
from trainers.run.concurrency import gather_or_cancel

MAX_IN_FLIGHT = 512  # each holds a socket, and a process may often have only 1,024


class VllmEngine:
    """An engine that spreads requests over vLLM servers: those that the config names, or ones that it starts."""

    def __init__(self, chat: ChatFormat, config: PolicyConfig, gpus: GpuPlan, run: Path) -> None:
        self._chat, self._config, self.gpus, self._run = chat, config, gpus, run
        self.servers: list[VllmServer] = []
        self.clients = [VllmClient(url, config) for url in config.vllm.urls]
        self.adapter: str | None = None  # the name that requests ask for
        self._asleep = False
        self._slots = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def start(self, model: str) -> None:
        config, groups = self._config, self.gpus.serve or ((),)
        for number, (gpus, port) in enumerate(zip(groups, free_ports(len(groups)), strict=True)):
            arguments = server_arguments(model, self._chat.context, config, len(gpus), self.gpus.vllm_memory)
            log = self._run / f"vllm{f'-{number}' * bool(number)}.log"
            self.servers.append(VllmServer(arguments, port, gpus, config, log))
        await gather_or_cancel(server.wait_until_ready(config.vllm.timeout) for server in self.servers)
        self.clients = [VllmClient(server.url, config, server.log_tail) for server in self.servers]

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        await self.wake()

        async def complete(request: Request) -> Completion:
            async with self._slots:
                client = self.clients[request.episode % len(self.clients)]
                return await client.complete(request, top_p, self._chat.stop_ids, self.adapter)

        return await gather_or_cancel(map(complete, requests))

    async def sleep(self) -> None:
        """If our servers share their GPUs, move their weights to the host and drop their caches."""
        if self.gpus.vllm_memory and self.servers and not self._asleep:
            await gather_or_cancel(client.post("/sleep?level=1") for client in self.clients)
            self._asleep = True

    def close(self) -> None:
        for server in self.servers:
            server.close()

    async def wake(self) -> None:
        if self._asleep:
            self._asleep = False  # a server holds requests that come before it is awake
            await gather_or_cancel(client.post("/wake_up") for client in self.clients)
