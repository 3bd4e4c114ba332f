"""Copying the learner's weights to the sampler. The RL loop decides when, and an engine never asks for them."""

import shutil
from statistics import fmean

import torch

from kernelgym.envs.prompts import example_solution
from kernelgym.errors import InfraError
from trainers import hf
from trainers.chat import ChatFormat
from trainers.config import Config
from trainers.inference.base import Request
from trainers.inference.in_process import InProcessEngine
from trainers.inference.vllm import VllmEngine
from trainers.inference.vllm_weights import TRANSFERS
from trainers.launch.placement import GpuPlan
from trainers.learner.learner import Learner
from trainers.run.concurrency import gather_or_cancel
from trainers.types import Row

DEFAULT_MAX_GAP = {"fp32": 0.005, "fp16": 0.05, "bf16": 0.2}
PROBE_PROMPT_TOKENS = 160  # more than a block of the prefix cache, so that a stale cache shows
PROBE_REQUESTS = 4
PROBE_REPLY_TOKENS = 16


class InProcessSync:
    """Keeps a transformers engine in this process up to date with the learner."""

    def __init__(self, learner: Learner, chat: ChatFormat, config: Config, gpus: GpuPlan) -> None:
        self.engine = InProcessEngine(None, chat.stop_ids, config.policy)
        self._learner, self._config, self._gpus = learner, config, gpus

    async def push(self) -> dict[str, float]:
        """Give the engine the learner's own model, or a copy if that is in another process or changes mid-rollout."""
        self.engine.model = None  # frees the old copy before the new one is loaded
        if self._learner.model and not self._config.train.overlap:
            self.engine.model = self._learner.model
            return {}
        self._learner.export(folder := self._config.folder.absolute() / "sampler-weights")
        model = hf.load_model(str(folder), hf.DTYPES[self._config.policy.precision])
        shutil.rmtree(folder)
        self.engine.model = model.to(torch.device("cuda", self._gpus.train[0])) if self._gpus.train else model
        return {}

    def close(self) -> None:
        self.engine.close()


class VllmSync:
    """Keeps vLLM servers up to date with the learner, and checks after each transfer that they agree."""

    def __init__(self, learner: Learner, chat: ChatFormat, config: Config, gpus: GpuPlan) -> None:
        self.engine = VllmEngine(chat, config.policy, gpus, config.folder)
        self._learner, self._chat, self._config = learner, chat, config.policy
        self._folder = config.folder.resolve() / "vllm-weights"
        self._transfer = TRANSFERS[config.policy.sync](learner, chat.tokenizer, self._folder)

    async def push(self) -> dict[str, float]:
        """Send the current weights. The first call starts the servers, unless the config names running ones."""
        engine, model = self.engine, self._transfer.stage()
        self._learner.release_memory()
        if starting := not engine.clients:
            await engine.start(model)
        await engine.wake()
        await self._transfer.send(engine.clients, starting)
        engine.adapter = self._transfer.adapter
        await gather_or_cancel(client.reset_prefix_cache() for client in engine.clients)
        return {"sync/logprob_gap": await self.verify()}

    async def verify(self) -> float:
        """The worst server's mean gap between its log-probabilities and the learner's, on a fixed prompt."""
        reply_tokens = min(PROBE_REPLY_TOKENS, self._chat.context // 2)
        prompt = self._chat.encode(example_solution()) * PROBE_PROMPT_TOKENS
        prompt = prompt[: min(PROBE_PROMPT_TOKENS, self._chat.context - reply_tokens)]
        servers = range(len(self.engine.clients))
        requests = [Request(prompt, reply_tokens, seed, server) for server in servers for seed in range(PROBE_REQUESTS)]
        completions = await self.engine.generate(requests)
        scored = self._learner.score([Row(prompt, completion.ids) for completion in completions])
        self._learner.release_memory()
        gaps: list[list[float]] = [[] for _ in servers]
        for request, theirs, ours in zip(requests, completions, scored, strict=True):
            gaps[request.episode] += (abs(a - b) for a, b in zip(theirs.logprobs, ours.logprobs, strict=True))
        limit = self._config.vllm.max_logprob_gap or DEFAULT_MAX_GAP[self._config.precision]
        for client, gap in zip(self.engine.clients, map(fmean, gaps), strict=True):
            if not gap <= limit:
                raise InfraError(
                    f"At {client.url}, vLLM's log-probabilities differ from the trainer's by {gap:.3g} on average, "
                    f"and policy.vllm.max_logprob_gap is {limit:g}. A server that you start yourself must have the "
                    "trainer's model and precision, --logprobs-mode processed_logprobs and --generation-config vllm."
                )
        return max(map(fmean, gaps))

    def close(self) -> None:
        self.engine.close()
        shutil.rmtree(self._folder, ignore_errors=True)


WeightSync = InProcessSync | VllmSync
SYNCS: dict[str, type[WeightSync]] = {"transformers": InProcessSync, "vllm": VllmSync}
