"""One vLLM server, with the work that is done beside it: tokenising its prompts and replies, and calling its routes.

A `Replica` is a Ray actor on the server's machine, so the server can stay on loopback and the driver does no work for
each token. A lone server, or a user's own, has its `Replica` in the driver's process.
"""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainers.chat import ChatFormat
from trainers.cluster.site import Site
from trainers.config import PolicyConfig
from trainers.inference.base import ChatCompletion, ChatRequest, Completion, Request
from trainers.inference.tokens import TokenPolicy
from trainers.inference.vllm_client import VllmClient
from trainers.inference.vllm_server import VllmServer, server_arguments
from trainers.launch.placement import GpuPlan
from trainers.model_files import on_disk
from trainers.run.concurrency import gather_or_cancel

MAX_IN_FLIGHT = 512  # each holds a socket, and a process may often have only 1,024
_TOKENS_SERVED = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)$", re.MULTILINE)


class Replica:
    """An engine over one server: that at `url`, or else the one that `launch` starts."""

    def __init__(
        self, chat: ChatFormat, config: PolicyConfig, url: str = "", slots: asyncio.Semaphore | None = None
    ) -> None:
        self._chat, self._config, self._slots = chat, config, slots or asyncio.Semaphore(MAX_IN_FLIGHT)
        self._server: VllmServer | None = None
        self._adapter: str | None = None
        self.client = VllmClient(url, config)

    async def launch(self, site: Site, model: str, gpus: GpuPlan, log: Path) -> str:
        """Start a server, and return its address once it answers."""
        if site.strategy:
            site.enter()
        folder = await asyncio.to_thread(on_disk, model)  # this machine's cache may not be the driver's
        arguments = server_arguments(folder, self._chat.context, self._config, gpus)
        server = self._server = VllmServer(arguments, site.gpus, self._config, log, takes_ipc=gpus.sync == "ipc")
        self.client = VllmClient(server.url, self._config, server.log_tail, server.socket)
        await server.wait_until_ready(self.client, self._config.vllm.timeout)
        return server.url

    async def use_adapter(self, name: str) -> None:
        """Make every later request ask for this adapter."""
        self._adapter = name

    async def reply(self, chat: ChatRequest, top_p: float) -> ChatCompletion | None:
        (completion,) = await TokenPolicy(self, self._chat, self._config.max_reply_tokens).complete([chat], top_p)
        return completion

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        async def complete(request: Request) -> Completion:
            async with self._slots:
                return await self.client.complete(request, top_p, self._chat.stop_ids, self._adapter)

        return await gather_or_cancel(map(complete, requests))

    async def post(self, route: str, body: dict[str, Any] | None = None) -> Any:
        return await self.client.post(route, body)

    async def get(self, route: str) -> Any:
        return await self.client.get(route)

    async def tokens_served(self) -> float | None:
        """Count the tokens that the server has read and written, or return None if its statistics are off.

        Its health route would not do, since that answers even if its engine hangs.
        """
        counts = _TOKENS_SERVED.findall(await self.client.get("/metrics"))
        return sum(map(float, counts)) if counts else None

    async def stop(self) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        if self._server:
            self._server.close()
