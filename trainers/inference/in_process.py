"""Sampling with transformers in this process. Its own `generate` has one seed per batch, and we need one per reply."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainers.config import PolicyConfig
from trainers.hf import autocast, release_gpu_memory
from trainers.inference.base import Completion, Request

# cuDNN's attention is left out: it builds a plan for each new length, and every token makes a new one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class InProcessEngine:
    """An engine that samples from `model` in batches of `policy.batch_size`."""

    def __init__(self, model: Any, stop_ids: Sequence[int], config: PolicyConfig) -> None:
        self.model, self._stop_ids, self._config = model, set(stop_ids), config
        self._busy, self._busy_seconds = asyncio.Lock(), 0.0

    async def generate(self, requests: Sequence[Request], top_p: float = 1.0) -> list[Completion]:
        """Sample a reply to each request. Calls take turns and never share a batch, so a run repeats exactly."""
        size, completions = self._config.batch_size, []
        async with self._busy:
            started = time.monotonic()
            self.model.eval()
            with torch.no_grad(), autocast(self.model.device, self._config), sdpa_kernel(_ATTENTION):
                for at in range(0, len(requests), size):
                    completions += await self._sample(requests[at : at + size], top_p)
            self._busy_seconds += time.monotonic() - started
        return completions

    def take_busy_seconds(self) -> float:
        """Return how long it has generated since the last call."""
        seconds, self._busy_seconds = self._busy_seconds, 0.0
        return seconds

    async def sleep(self) -> None:
        release_gpu_memory()

    def close(self) -> None:
        self.model = None

    async def _sample(self, requests: Sequence[Request], top_p: float) -> list[Completion]:
        device = self.model.device
        # A group's episodes start from one prompt, which is read once.
        prompts = {prompt: at for at, prompt in enumerate(dict.fromkeys(tuple(r.prompt_ids) for r in requests))}
        width = max(map(len, prompts))
        tokens = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.arange(width, device=device) >= torch.tensor([[width - len(p)] for p in prompts], device=device)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        ids: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        active, cache = list(range(len(requests))), None
        rows = [prompts[tuple(request.prompt_ids)] for request in requests]  # of the batch, for each active request
        while active:
            await asyncio.sleep(0)  # lets the task be cancelled between tokens
            output = self.model(
                input_ids=tokens,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            uniforms = torch.cat([torch.rand(1, generator=generators[i], dtype=torch.float64) for i in active])
            logits = output.logits[rows, -1].float() / self._config.temperature
            tokens, chosen = draw(logits, top_p, uniforms.to(device))
            going = []
            for place, (index, token, logprob) in enumerate(zip(active, tokens.tolist(), chosen.tolist(), strict=True)):
                ids[index].append(token)
                logprobs[index].append(logprob)
                if token not in self._stop_ids and len(ids[index]) < requests[index].max_tokens:
                    going.append(place)
            cache, kept = output.past_key_values, [rows[place] for place in going]
            if kept and kept != list(range(len(mask))):
                cache.batch_select_indices(torch.tensor(kept, device=device))
            active, rows = [active[place] for place in going], list(range(len(going)))
            tokens, positions = tokens[going][:, None], positions[kept][:, -1:] + 1
            mask = torch.nn.functional.pad(mask[kept], (0, 1), value=True)
        return [Completion(drawn, logs, drawn[-1] in self._stop_ids) for drawn, logs in zip(ids, logprobs, strict=True)]


def draw(logits: torch.Tensor, top_p: float, uniforms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a token for each row by inverting its distribution at a uniform number. Also returns the log-probability."""
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        dropped = probabilities.cumsum(-1) - probabilities >= top_p
        logits = logits.masked_fill(dropped.scatter(-1, order, dropped), -torch.inf)
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.double().exp().cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]
