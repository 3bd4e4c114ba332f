"""Copying the learner's weights to the sampler. The RL loop decides when, and an engine never asks for them."""

import shutil
from statistics import fmean

import torch

from kernelgym.envs.prompts import example_solution
from kernelgym.errors import InfraError
from trainers import hf
from trainers.chat import ChatFormat
from trainers.cluster.machines import Machines
from trainers.config import Config
from trainers.inference.base import Request
from trainers.inference.in_process import InProcessEngine
from trainers.inference.tokens import TokenPolicy
from trainers.inference.vllm import VllmEngine, VllmPolicy
from trainers.inference.vllm_handle import ServerHandle
from trainers.inference.vllm_weights import TRANSFERS
from trainers.learner.learner import Learner
from trainers.types import Row

DEFAULT_MAX_GAP = {"fp32": 0.005, "fp16": 0.05, "bf16": 0.2}
DIRECT = ("ipc", "nccl")
PROBE_PROMPT_TOKENS = 160  # more than a block of the prefix cache, so that a stale cache shows
PROBE_REQUESTS = 4
PROBE_REPLY_TOKENS = 16


class NoDirectTransferError(InfraError):
    """The first transfer by IPC or NCCL failed, and the config leaves the run free to use the disk."""


class InProcessSync:
    """Keeps a transformers engine in this process up to date with the learner."""

    def __init__(self, learner: Learner, chat: ChatFormat, config: Config, machines: Machines) -> None:
        self.engine = InProcessEngine(None, chat.stop_ids, config.policy)
        self._learner, self._config, self._gpus = learner, config, machines.gpus
        sleep = self.engine.sleep if machines.gpus.sampler_shares_with_grader else None
        self.policy = TokenPolicy(self.engine, chat, config.policy.max_reply_tokens, sleep)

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

    def __init__(self, learner: Learner, chat: ChatFormat, config: Config, machines: Machines) -> None:
        self.engine, self._kind = VllmEngine(chat, config, machines), machines.gpus.sync
        sleep = self.engine.sleep if machines.gpus.sampler_shares_with_grader else None
        self.policy = VllmPolicy(self.engine, chat, config.policy.max_reply_tokens, sleep)
        self._learner, self._chat, self._config, self._machines = learner, chat, config.policy, machines
        self._folder = config.folder.resolve() / "vllm-weights"
        self._transfer = TRANSFERS[self._kind](self._kind, learner, chat.tokenizer, self._folder)

    async def push(self) -> dict[str, float]:
        """Send the current weights. The first call starts the servers, unless the config names running ones."""
        await (fleet := self.engine.fleet).hold()
        self._transfer.stage()
        self._learner.release_memory()
        if starting := not fleet.started:
            await fleet.start(self._transfer)
        try:
            await self._send(starting)
            gap = await self.verify()
        except InfraError as error:
            if self._kind in DIRECT and not (self._config.vllm.sync or self._machines.has_sent_weights):
                raise NoDirectTransferError(f"The first transfer by {self._kind} failed. {error}") from None
            raise
        self._machines.has_sent_weights = True
        return {"sync/logprob_gap": gap}

    async def _send(self, just_started: bool) -> None:
        engine = self.engine
        if by_ipc := self._kind == "ipc":  # its buffer needs the room that the servers' caches take
            await engine.sleep()
        await engine.wake(weights_only=by_ipc)
        await self._transfer.send(engine.fleet, just_started)
        if self._kind in DIRECT:
            self._learner.release_memory()
        await engine.wake()
        await engine.fleet.on_each(self._transfer.prove)
        await engine.fleet.on_each(_reset_prefix_cache)

    async def verify(self) -> float:
        """The worst server's mean gap between its log-probabilities and the learner's, on a fixed prompt."""
        reply_tokens = min(PROBE_REPLY_TOKENS, self._chat.context // 2)
        prompt = self._chat.encode(example_solution()) * PROBE_PROMPT_TOKENS
        prompt = prompt[: min(PROBE_PROMPT_TOKENS, self._chat.context - reply_tokens)]
        servers = {number: server.name for number, server in self.engine.fleet.live.items()} or {0: "a new server"}
        requests = [Request(prompt, reply_tokens, seed, server) for server in servers for seed in range(PROBE_REQUESTS)]
        completions = await self.engine.generate(requests)
        scored = self._learner.score([Row(prompt, completion.ids) for completion in completions])
        self._learner.release_memory()
        gaps: dict[int, list[float]] = {number: [] for number in servers}
        for request, theirs, ours in zip(requests, completions, scored, strict=True):
            gaps[request.episode] += (abs(a - b) for a, b in zip(theirs.logprobs, ours.logprobs, strict=True))
        limit = self._config.vllm.max_logprob_gap or DEFAULT_MAX_GAP[self._config.precision]
        for name, gap in zip(servers.values(), map(fmean, gaps.values()), strict=True):
            if not gap <= limit:
                raise InfraError(
                    f"At {name}, vLLM's log-probabilities differ from the trainer's by {gap:.3g} on average, "
                    f"and policy.vllm.max_logprob_gap is {limit:g}. A server that you start yourself must have the "
                    "trainer's model and precision, --logprobs-mode processed_logprobs and --generation-config vllm."
                )
        return max(map(fmean, gaps.values()))

    def close(self) -> None:
        self.engine.close()
        shutil.rmtree(self._folder, ignore_errors=True)


async def _reset_prefix_cache(server: ServerHandle) -> None:
    if not (await server.post("/reset_prefix_cache") or {}).get("success", True):
        raise InfraError(f"vLLM at {server.name} could not reset its prefix cache. Is another client using it?")


WeightSync = InProcessSync | VllmSync
SYNCS: dict[str, type[WeightSync]] = {"transformers": InProcessSync, "vllm": VllmSync}
