"""Sampling from vLLM servers, which get the learner's weights after each step."""

import asyncio
import shutil
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from kernelgym.errors import InfraError
from kernelgym.prompts import EXAMPLE_SOLUTION
from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.gpu_plan import GpuPlan
from trainers.learner.learner import Learner
from trainers.policies.base import Completion, Request
from trainers.policies.vllm_client import VllmClient
from trainers.policies.vllm_server import VllmServer, free_ports, server_arguments
from trainers.policies.vllm_weights import SYNCS
from trainers.records import Row
from trainers.stopping import together

MAX_IN_FLIGHT = 512  # each holds a socket, and a process may often have only 1,024
DEFAULT_MAX_GAP = {"fp32": 0.005, "fp16": 0.05, "bf16": 0.2}
PROBE_PROMPT_TOKENS = 160  # more than a block of the prefix cache, so that a stale cache shows
PROBE_REQUESTS = 4
PROBE_REPLY_TOKENS = 16


class VllmEngine:
    def __init__(self, learner: Learner, chat: ChatFormat, config: PolicyConfig, gpus: GpuPlan, run: Path) -> None:
        self._learner, self._chat, self._config, self._gpus = learner, chat, config, gpus
        self._run, self._folder = run, run.resolve() / "vllm-weights"
        self._sync = SYNCS[config.sync](learner, chat.tokenizer, self._folder)
        self._servers: list[VllmServer] = []
        self.clients = [VllmClient(url, config) for url in config.vllm.urls]
        self._asleep = False
        self._room: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        await self._wake()
        loop = asyncio.get_running_loop()
        self._room = {loop: self._room.get(loop) or asyncio.Semaphore(MAX_IN_FLIGHT)}

        async def complete(request: Request) -> Completion:
            async with self._room[loop]:
                client = self.clients[request.episode % len(self.clients)]
                return await client.complete(request, top_p, self._chat.stop_ids, self._sync.model)

        return await together(map(complete, requests))

    async def update(self) -> dict[str, float]:
        """The first call starts the servers, unless the config names running ones."""
        model = self._sync.stage()
        self._learner.release_memory()
        if starting := not self.clients:
            await self._start(model)
        await self._wake()
        await self._sync.send(self.clients, starting)
        await together(client.reset_prefix_cache() for client in self.clients)
        return {"sync/logprob_gap": await self.verify()}

    async def verify(self) -> float:
        """The worst server's mean gap between its log-probabilities and the learner's, on a fixed prompt."""
        reply_tokens = min(PROBE_REPLY_TOKENS, self._chat.context // 2)
        prompt = self._chat.encode(EXAMPLE_SOLUTION.read_text()) * PROBE_PROMPT_TOKENS
        prompt = prompt[: min(PROBE_PROMPT_TOKENS, self._chat.context - reply_tokens)]
        servers = range(len(self.clients))
        requests = [Request(prompt, reply_tokens, seed, server) for server in servers for seed in range(PROBE_REQUESTS)]
        completions = await self.generate(requests)
        scored = self._learner.score([Row(prompt, completion.ids) for completion in completions])
        self._learner.release_memory()
        gaps: list[list[float]] = [[] for _ in servers]
        for request, theirs, ours in zip(requests, completions, scored, strict=True):
            gaps[request.episode] += (abs(a - b) for a, b in zip(theirs.logprobs, ours.logprobs, strict=True))
        limit = self._config.vllm.max_logprob_gap or DEFAULT_MAX_GAP[self._config.precision]
        for client, gap in zip(self.clients, map(fmean, gaps), strict=True):
            if not gap <= limit:
                raise InfraError(
                    f"At {client.url}, vLLM's log-probabilities differ from the trainer's by {gap:.3g} on average, "
                    f"and policy.vllm.max_logprob_gap is {limit:g}. A server that you start yourself must have the "
                    "trainer's model and precision, --logprobs-mode processed_logprobs and --generation-config vllm."
                )
        return max(map(fmean, gaps))

    async def sleep(self) -> None:
        """Level 1 moves the weights to the host and drops the cache."""
        if self._gpus.vllm_memory and self._servers and not self._asleep:
            await together(client.post("/sleep?level=1") for client in self.clients)
            self._asleep = True

    def close(self) -> None:
        for server in self._servers:
            server.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _wake(self) -> None:
        if self._asleep:
            self._asleep = False  # a server holds requests that come before it is awake
            await together(client.post("/wake_up") for client in self.clients)

    async def _start(self, model: str) -> None:
        config, groups = self._config, self._gpus.serve or ((),)
        for number, (gpus, port) in enumerate(zip(groups, free_ports(len(groups)), strict=True)):
            arguments = server_arguments(model, self._chat.context, config, len(gpus), self._gpus.vllm_memory)
            log = self._run / f"vllm{f'-{number}' * bool(number)}.log"
            self._servers.append(VllmServer(arguments, port, gpus, config, log))
        await together(server.wait_until_ready(config.vllm.timeout) for server in self._servers)
        self.clients = [VllmClient(server.url, config, server.last_words) for server in self._servers]
