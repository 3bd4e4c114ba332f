"""One-turn steps of our trainer beside TRL's `GRPOTrainer`: the same model, prompts, batch and reward.

Both sample in their own process, in float32, with one forward and backward pass for the batch. The reward is a hash
of the reply, so that it costs nothing and every group has signal. We also score every turn first, for MRS.
"""

import argparse
import json
import sys
import tempfile
import time
import zlib
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.common import positive, print_table
from benchmarks.stand_in import StandInWorker
from kernelgym import Task, Verdict
from kernelgym.config import load_config
from kernelgym.pool.pool import Pool
from rewards.verdict import Status
from trainers import hf
from trainers.config import Config
from trainers.launch.pipeline import train
from trainers.launch.plan import Plan, make_plan
from trainers.rl.task_sampler import task_order
from trainers.types import Job


def reward(reply: str) -> float:
    return zlib.crc32(reply.encode()) / 2**32


class HashingWorker(StandInWorker):
    def grade(self, task: Task, solution: str) -> Verdict:
        return Verdict(status=Status.CORRECT, speedup=reward(solution), coverage=1.0, checked_size="full")


def ours(plan: Plan) -> list[float]:
    """Without the first step, which warms up, and the last, which saves."""
    with patch("trainers.launch.pools.open_pool", lambda *_: Pool([HashingWorker()], cache=False)):
        train(plan)
    return [json.loads(line)["time/step"] for line in (plan.folder / "metrics.jsonl").read_text().splitlines()[2:-1]]


def theirs(plan: Plan) -> list[float]:
    config, ends = plan.config, []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.monotonic())

    order, batch = task_order(plan.train_tasks, config.seed, 0), config.train
    prompts = [{"prompt": plan.prompts.opening(next(order))} for _ in range(batch.steps * batch.tasks_per_step)]
    arguments = GRPOConfig(
        output_dir=str(plan.folder / "trl"),
        max_steps=batch.steps,
        per_device_train_batch_size=batch.tasks_per_step * batch.episodes_per_task,
        num_generations=batch.episodes_per_task,
        max_completion_length=config.policy.max_reply_tokens,
        learning_rate=batch.learning_rate,
        shuffle_dataset=False,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        hf.load_model(config.policy.model),
        lambda completions, **_: [reward(completion[0]["content"]) for completion in completions],
        arguments,
        train_dataset=Dataset.from_list(prompts),
        processing_class=hf.load_tokenizer(config.policy.model),
        callbacks=[Clock()],
    ).train()
    return [end - start for start, end in pairwise(ends[:-1])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub name, or a checkpoint such as a quickstart's step-0")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="over the quickstart's config")
    parser.add_argument("--rounds", type=positive, default=3, help="how often the two take turns")
    args = parser.parse_args()
    settings = [f"policy.model={args.model}", "sft.data=null", "tasks.holdout=0", "env.max_turns=1", "train.steps=8"]
    settings += ["train.learning_rate=1e-6", "train.save_every=1000", "train.micro_batch_tokens=1000000"]
    times: dict[str, list[float]] = {"KernelGym": [], "GRPOTrainer": []}
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            config = load_config(Config, "quickstart", [*settings, *args.overrides, f"run.dir={Path(folder)}"])
            plan = make_plan(config, "benchmark", Job.TRAIN)
            times["KernelGym"] += ours(plan)
            times["GRPOTrainer"] += theirs(plan)
    base = median(times["GRPOTrainer"])
    rows = (
        [name, str(len(all_)), f"{median(all_):.2f} s", f"{median(all_) / base:.2f}"] for name, all_ in times.items()
    )
    print_table(["Trainer", "Steps", "Median step", "Of TRL's"], rows)


if __name__ == "__main__":
    main()
