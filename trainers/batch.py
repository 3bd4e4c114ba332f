"""One step's episodes, with their credit. Groups that have no signal may be replaced."""

import time
from dataclasses import dataclass, replace

from kernelgym.seeds import derive_seed
from trainers.checkpoints import FeedState
from trainers.config import Config
from trainers.credit import assign_credit, has_signal
from trainers.feed import Feed
from trainers.masks import with_mask
from trainers.metrics import episode_metrics
from trainers.records import Episode, Mask
from trainers.rollout import Rollout, Waits
from trainers.screen import Screen


@dataclass(frozen=True)
class Batch:
    step: int
    episodes: list[Episode]
    dropped: list[Episode]
    metrics: dict[str, float]
    feed: FeedState  # once these tasks were taken


async def sample_batch(step: int, version: int, feed: Feed, screen: Screen, rollout: Rollout, config: Config) -> Batch:
    algorithm, size, started, waits = config.algorithm, config.train.episodes_per_task, time.monotonic(), Waits()
    kept, dropped, signals = list[Episode](), list[Episode](), list[bool]()
    for attempt in range(algorithm.replace_rounds + 1):
        if not (wanted := config.train.tasks_per_step - len(kept) // size):
            break
        seed = derive_seed(config.seed, "train", step, *[attempt] * bool(attempt))
        episodes = await rollout.run(await feed.take(wanted), size, seed, version, waits=waits)
        screen.review(episodes, config.train.max_infra_share * config.train.tasks_per_step / wanted)
        for start in range(0, len(episodes), size):
            group = [replace(episode, group=len(signals)) for episode in episodes[start : start + size]]
            group = assign_credit(group, config.reward, algorithm)
            feed.observe(group)
            signals.append(has_signal(group, algorithm))
            if signals[-1] or not algorithm.replace_rounds:
                kept += group
            else:
                dropped += (with_mask(episode, [Mask.NO_SIGNAL] * len(episode.turns)) for episode in group)
    seconds, metrics = time.monotonic() - started, episode_metrics(kept + dropped, config.reward)
    metrics |= {"groups": len(kept) // size, "no_signal": signals.count(False) / len(signals)}
    metrics = {f"train/{key}": value for key, value in metrics.items()} | {
        "tasks/unusable": len(screen.unusable),
        "time/rollout": seconds,
        "time/rollout_tokens_per_second": sum(len(t.reply_ids) for e in kept + dropped for t in e.turns) / seconds,
        "time/turn_generating": waits.generating / max(waits.turns, 1),
        "time/turn_grading": waits.grading / max(waits.turns, 1),
    }
    return Batch(step, kept, dropped, metrics, feed.state())
