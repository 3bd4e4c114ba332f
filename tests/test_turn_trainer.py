import copy
import random

import pytest
import torch
from trainers.loss import token_losses
from trainers.turn_trainer import TurnTrainer

from trainers import hf
from trainers.config import AlgorithmConfig, Config
from trainers.records import Row
from trainers.tiny import build_tiny_policy

TEMPERATURE, LEARNING_RATE, DECAY, CLIP = 0.7, 1e-3, 0.1, 0.05


def plain_logprobs(model, row):
    logits = model(torch.tensor([row.prompt_ids + row.reply_ids])).logits[0, len(row.prompt_ids) - 1 : -1]
    return (logits / TEMPERATURE).log_softmax(-1)[range(len(row.reply_ids)), row.reply_ids]


def train_one_step(model, rows, accumulation, folder):
    train = {"steps": 1, "tasks_per_step": 2, "episodes_per_task": 3, "gradient_accumulation": accumulation}
    train |= {"learning_rate": LEARNING_RATE, "weight_decay": DECAY, "max_grad_norm": CLIP}
    config = Config(policy={"model": "m"}, train=train, env={"max_turns": 2}, algorithm={"normaliser_tokens": 10})
    hf.prepare_for_rl(model, TEMPERATURE)
    trainer, logs = TurnTrainer(model, config, lambda step: rows, folder), {}
    hf.on_each_step(trainer, lambda step, new: logs.update(new))
    trainer.train()
    return logs


@pytest.mark.parametrize("accumulation", [1, 2, 5, None, 16])
def test_one_step_equals_a_hand_computed_one(accumulation, tmp_path):
    model, _ = build_tiny_policy([], seed=0)
    by_hand, draws, rows = copy.deepcopy(model), random.Random(0), []
    for _ in range(9):  # three of the batch's twelve turns are masked
        row = Row(*([draws.randrange(200) for _ in range(draws.randint(1, 9))] for _ in range(2)))
        old = [logprob + draws.choice([-1.5, -0.3, 0, 0.4]) for logprob in plain_logprobs(by_hand, row).tolist()]
        rows.append(Row(row.prompt_ids, row.reply_ids, old, draws.uniform(-2, 2)))

    loss = 0
    for row in rows:
        for ratio in (plain_logprobs(by_hand, row) - torch.tensor(row.old_logprobs)).exp():
            clipped = ratio.clamp(max=1.28) if row.advantage > 0 else ratio.clamp(0.8, 3)
            loss -= row.advantage * clipped / (12 * 10)
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in by_hand.parameters()]).norm().item()
    assert norm > CLIP

    logs = train_one_step(model, rows, accumulation, tmp_path)
    assert (logs["loss"], logs["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)
    for (name, before), after in zip(by_hand.named_parameters(), model.parameters(), strict=True):
        gradient = before.grad * CLIP / norm
        decayed = before if "norm" in name else before * (1 - LEARNING_RATE * DECAY)
        # AdamW's first step, after bias correction.
        expected = decayed - LEARNING_RATE * gradient / (gradient.abs() + 1e-8)
        torch.testing.assert_close(after.cpu(), expected, rtol=0, atol=LEARNING_RATE / 100)


def test_a_fully_masked_batch_is_finite(tmp_path):
    model, _ = build_tiny_policy([], seed=0)
    logs = train_one_step(model, [], 3, tmp_path)
    assert (logs["loss"], logs["grad_norm"]) == (0, 0)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_huge_ratio_has_a_finite_gradient():
    logprobs = torch.zeros(2, requires_grad=True)
    losses = token_losses(logprobs, torch.full((2,), -200.0), torch.tensor([1.0, -1.0]), AlgorithmConfig())
    assert losses.tolist() == pytest.approx([-1.28, 3])
    assert torch.autograd.grad(losses.sum(), logprobs)[0].tolist() == [0, 0]
