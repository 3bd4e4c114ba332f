"""Token-level PPO with a dual clip, and the KL term."""

import torch

from trainers.config import AlgorithmConfig


def token_losses(
    logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor, config: AlgorithmConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's loss, and whether a clip removed its gradient."""
    ratio = (logprobs - old_logprobs).clamp(max=20).exp()
    plain = -advantages * ratio
    losses = torch.maximum(plain, -advantages * ratio.clamp(config.clip_low, config.clip_high))
    # With a negative advantage, PPO's own clip leaves a large ratio unbounded.
    losses = torch.where(advantages < 0, torch.minimum(losses, -advantages * config.dual_clip), losses)
    return losses, losses != plain


def token_kl(logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Return the k3 estimate of KL(policy, reference) at each token, which is never negative."""
    difference = (reference_logprobs - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1
