"""From a batch to one update."""

import random
import time
from dataclasses import replace
from itertools import islice

from kernelgym.seeds import derive_seed
from trainers.batch import Batch
from trainers.config import Config
from trainers.learner.learner import Learner
from trainers.masks import Judged, judge
from trainers.metrics import mask_metrics
from trainers.records import Row


def judge_batch(batch: Batch, learner: Learner, config: Config) -> tuple[list[Judged], dict[str, float]]:
    """Compare the sampler's log-probabilities with the learner's, and settle the masks."""
    started, version = time.monotonic(), batch.step - 1
    turns = [turn for episode in batch.episodes for turn in episode.turns]
    scored = learner.score([Row(turn.prompt_ids, turn.reply_ids) for turn in turns])
    logprobs = (turn.logprobs for turn in scored)
    draws = random.Random(derive_seed(derive_seed(config.seed, "train", batch.step), "prs"))
    judged = [judge(e, list(islice(logprobs, len(e.turns))), version, config, draws) for e in batch.episodes]
    metrics = mask_metrics(judged, version, config.algorithm.tis)
    if turns:
        metrics["entropy"] = sum(turn.entropy for turn in scored) / sum(len(turn.reply_ids) for turn in turns)
    return judged, {f"train/{k}": v for k, v in metrics.items()} | {"time/score": time.monotonic() - started}


def update_policy(judged: list[Judged], step: int, learner: Learner, config: Config) -> dict[str, float]:
    rows = [row for episode in judged for row in episode.rows]
    if config.algorithm.kl and rows:
        reference = learner.score(rows, reference=True)
        rows = [replace(row, reference_logprobs=old.logprobs) for row, old in zip(rows, reference, strict=True)]
    started = time.monotonic()
    metrics = learner.update(rows, derive_seed(config.seed, "minibatches", step)) | {"skipped": float(not rows)}
    speed = sum(row.tokens for row in rows) / (time.monotonic() - started)
    return {f"train/{key}": value for key, value in metrics.items()} | {"time/update_tokens_per_second": speed}
