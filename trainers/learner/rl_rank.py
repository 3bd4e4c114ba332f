"""One rank's part in RL. It does not use `transformers.Trainer`, which fixes the number of micro-batches in a step."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from kernelgym.errors import InfraError
from kernelgym.seeds import derive_seed
from trainers import hf
from trainers.config import Config
from trainers.inference.vllm_client import Receiver
from trainers.learner import optimiser_state, weights
from trainers.learner.batches import padded_length
from trainers.learner.direct_transfer import DirectSender
from trainers.learner.loss import token_kl, token_losses
from trainers.learner.parallel import (
    check_master_weights,
    forget_accelerator,
    peak_memory_gb,
    shard_frozen,
    start_accelerator,
    uses_deepspeed,
)
from trainers.learner.sharding import DeferredWeights
from trainers.run.disk import writing
from trainers.types import Row, Scored, as_floats

Batches = Sequence[Sequence[Row]]
LOSS_SCALES = 20  # to try in fp16
# Stands in for an empty micro-batch, since the other ranks wait for this one. Its loss is not counted.
_FILLER = Row([0], [0], [0.0], reference_logprobs=[0.0])


class RlRank:
    """One rank's model and optimiser, with the forward and backward passes of RL."""

    def __init__(self, config: Config, start: str, origin: str, pads: bool = False) -> None:
        """Load the model at `start`. `origin` is the policy before RL, and differs from `start` only after a resume."""
        self._config, self._dtype, self._pads = config, hf.DTYPES[config.policy.precision], pads
        self._shards = config.train.parallel == "fsdp"
        forget_accelerator()  # an earlier stage's settings would change how transformers loads
        self.model = hf.load_trainable(start, config.policy, derive_seed(config.seed, "lora"), unread=self._shards)
        deferred = [DeferredWeights(self.model, self._dtype)] if self._shards else []
        self._reference = None
        if config.algorithm.kl:  # unless it is sharded, it waits on the host, and takes the GPU only to score
            self._reference = hf.load_model(origin, self._dtype, unread=self._shards).requires_grad_(False).eval()
            hf.prepare_for_rl(self._reference, config.policy.temperature)
        hf.prepare_for_rl(self.model, config.policy.temperature)
        if config.policy.gradient_checkpointing:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self._accelerator = start_accelerator(config, config.train.max_grad_norm)
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {"params": parameters, "weight_decay": config.train.weight_decay * decays}
            for decays in (True, False)  # matrices do, and biases and norms do not
            if (parameters := [parameter for parameter in trainable if (parameter.ndim > 1) == decays])
        ]
        optimiser = torch.optim.AdamW(groups, config.train.learning_rate, fused=True)
        self._wrapped, self.optimiser = self._accelerator.prepare(self.model, optimiser)
        check_master_weights(self.optimiser.optimizer)
        if self._reference and self._shards:
            deferred.append(DeferredWeights(self._reference, self._dtype))
            shard_frozen(self._accelerator, self._reference)
        for one in deferred:
            one.fill(self._accelerator.device)
        self._sender = DirectSender(self.model, self._dtype)

    def score(self, batches: Batches) -> list[list[Scored]]:
        scored = self._score(self._wrapped, batches)
        weights.reshard(self.model)
        return scored

    def score_reference(self, batches: Batches) -> list[list[Scored]]:
        assert self._reference
        if self._shards:
            scored = self._score(self._reference, batches)
            weights.reshard(self._reference)
        else:
            scored = self._score(self._reference.to(self._accelerator.device), batches)
            self._reference.cpu()
        return scored

    def update(self, batches: Batches, normaliser: float) -> Counter[str]:
        """Take one optimiser step. Returns this rank's sums, and the norm of the whole gradient."""
        self._wrapped.train()
        if self._config.train.offload_optimiser:
            optimiser_state.move(self.optimiser, self._accelerator.device)
        for _ in range(LOSS_SCALES):
            sums: Any = Counter[str]()
            for number, rows in enumerate(batches, 1):
                sums.update(self._backward(rows, normaliser, last=number == len(batches)))
            limit = self._config.train.max_grad_norm or math.inf
            sums["grad_norm"] = float(self._accelerator.clip_grad_norm_(self.model.parameters(), limit) or 0)
            finite = 0 <= sums["grad_norm"] < math.inf  # DeepSpeed says -1 for one that is not
            if not finite and self._config.policy.precision != "fp16":
                break
            self.optimiser.step()  # if fp16 has overflowed, this only lowers the loss scale
            self.optimiser.zero_grad()
            if finite and not self.optimiser.step_was_skipped:
                return sums  # type: ignore[no-any-return]
        self.optimiser.zero_grad()
        raise InfraError("The loss or its gradient is not finite. Try a lower train.learning_rate.")

    peak_memory_gb = staticmethod(peak_memory_gb)

    def release_memory(self) -> None:
        if self._config.train.offload_optimiser:
            optimiser_state.move(self.optimiser, torch.device("cpu"))
        hf.release_gpu_memory()

    def save(self, folder: Path) -> None:
        with writing(folder):
            weights.save_model(self.model, folder)
            optimiser_state.save(self._accelerator, self._wrapped, self.optimiser, folder)

    def restore(self, folder: Path) -> bool:
        return optimiser_state.load(self._accelerator, self._wrapped, self.optimiser, folder)

    def export(self, folder: Path) -> None:
        with writing(folder):
            weights.save_model(self.model, folder, self._dtype, untied=True)

    def send(self, kind: str, receivers: Sequence[Receiver]) -> None:
        self._sender.send(kind, receivers)

    def digests(self) -> dict[str, str]:
        """Hash the embedding and the output head as a sampler would hold them. Every update changes the head."""
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        return {
            f"{name}.weight": hashlib.sha256(
                weights.full_tensor(module.weight).to(self._dtype).cpu().view(torch.uint8).numpy().data
            ).hexdigest()
            for name, module in self.model.named_modules()
            if module in ends
        }

    @torch.no_grad()
    def _score(self, model: Any, batches: Batches) -> list[list[Scored]]:
        model.eval()
        scored = []
        for rows in batches:
            sizes = [len(row.reply_ids) for row in rows or [_FILLER]]
            logprobs, entropies = (values.split(sizes)[: len(rows)] for values in self._forward(model, rows))
            pairs = zip(logprobs, entropies, strict=True)
            scored.append([Scored(as_floats(own.tolist()), entropy.sum().item()) for own, entropy in pairs])
        return scored

    def _forward(self, model: Any, rows: Sequence[Row]) -> tuple[torch.Tensor, torch.Tensor]:
        rows, device, policy = rows or [_FILLER], self._accelerator.device, self._config.policy
        width = max(row.tokens for row in rows)
        if self._pads:
            width = padded_length(width, policy.max_context_tokens, hf.max_positions(self.model.config))
        with hf.autocast(device, policy, cache=False):
            return hf.reply_logprobs(model, rows, device, width)

    def _backward(self, rows: Sequence[Row], normaliser: float, last: bool) -> dict[str, float]:
        accelerator, algorithm, is_filler = self._accelerator, self._config.algorithm, not rows
        rows = rows or [_FILLER]

        def per_token(values: Any) -> torch.Tensor:
            return torch.tensor([value for row in rows for value in values(row)], device=accelerator.device)

        accelerator.sync_gradients = last
        # FSDP must reduce after every micro-batch, or each rank would hold the whole gradient.
        waits = not last and self._config.train.parallel == "ddp"
        with accelerator.no_sync(self._wrapped) if waits else nullcontext():
            logprobs, entropies = self._forward(self._wrapped, rows)
            advantages = per_token(lambda row: [row.advantage] * len(row.reply_ids))
            losses, clipped = token_losses(logprobs, per_token(lambda row: row.old_logprobs), advantages, algorithm)
            total = (losses * per_token(lambda row: row.weights or [1.0] * len(row.reply_ids))).sum()
            sums = {"tokens": float(len(logprobs)), "clipped": clipped.sum().item()}
            if algorithm.kl:
                kl = token_kl(logprobs, per_token(lambda row: row.reference_logprobs)).sum()
                total, sums["kl"] = total + algorithm.kl * kl, kl.item()
            if algorithm.entropy:
                total = total - algorithm.entropy * entropies.sum()
            loss = total / normaliser
            if is_filler:  # the backward pass must still run, since the other ranks wait for it
                loss = loss * 0
            options = {"scale_wrt_gas": False} if uses_deepspeed(accelerator) else {}
            accelerator.backward(loss * accelerator.num_processes, **options)  # gradients are averaged over ranks
        return {} if is_filler else sums | {"loss": loss.item()}
