"""vLLM servers that get the learner's weights after each step."""

import shutil
from pathlib import Path
from statistics import fmean

from kernelgym.envs.prompts import example_solution
from kernelgym.errors import InfraError
from trainers.chat import ChatFormat
from trainers.config import PolicyConfig
from trainers.gpu_plan import GpuPlan
from trainers.learner.learner import Learner
from trainers.policies.base import Request
from trainers.policies.vllm_fleet import VllmFleet
from trainers.policies.vllm_weights import SYNCS
from trainers.records import Row
from trainers.stopping import together

DEFAULT_MAX_GAP = {"fp32": 0.005, "fp16": 0.05, "bf16": 0.2}
PROBE_PROMPT_TOKENS = 160  # more than a block of the prefix cache, so that a stale cache shows
PROBE_REQUESTS = 4
PROBE_REPLY_TOKENS = 16


class VllmEngine(VllmFleet):
    def __init__(self, learner: Learner, chat: ChatFormat, config: PolicyConfig, gpus: GpuPlan, run: Path) -> None:
        super().__init__(chat, config, gpus, run)
        self._learner, self._folder = learner, run.resolve() / "vllm-weights"
        self._sync = SYNCS[config.sync](learner, chat.tokenizer, self._folder)

    async def update(self) -> dict[str, float]:
        """The first call starts the servers, unless the config names running ones."""
        model = self._sync.stage()
        self._learner.release_memory()
        if starting := not self.clients:
            await self.start(model)
        await self._wake()
        await self._sync.send(self.clients, starting)
        self._adapter = self._sync.model
        await together(client.reset_prefix_cache() for client in self.clients)
        return {"sync/logprob_gap": await self.verify()}

    async def verify(self) -> float:
        """The worst server's mean gap between its log-probabilities and the learner's, on a fixed prompt."""
        reply_tokens = min(PROBE_REPLY_TOKENS, self._chat.context // 2)
        prompt = self._chat.encode(example_solution()) * PROBE_PROMPT_TOKENS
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

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._folder, ignore_errors=True)
