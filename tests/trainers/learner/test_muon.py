"""Muon, beside PyTorch's own optimisers."""

import copy

import torch

from trainers.learner.muon import MOMENTUM, Muon
from trainers.sft.tiny import build_tiny_policy


def test_steps_are_those_of_pytorchs_muon_and_adamw():
    model, _ = build_tiny_policy([[{"role": "user", "content": "a b"}]], seed=0)
    start, twin = copy.deepcopy(model), copy.deepcopy(model)
    matrices = [weight for weight in twin.model.layers.parameters() if weight.dim() == 2]
    optimisers = [
        Muon(model, 1e-3),
        torch.optim.Muon(matrices, 1e-3, weight_decay=0, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(list(set(twin.parameters()) - set(matrices)), 1e-3, weight_decay=0),
    ]
    draws = torch.Generator().manual_seed(0)
    for _ in range(3):
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            ours.grad = torch.randn(ours.shape, generator=draws)
            theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for before, ours, theirs in zip(start.parameters(), model.parameters(), twin.parameters(), strict=True):
        assert (ours - theirs).norm() < 0.05 * (theirs - before).norm()
