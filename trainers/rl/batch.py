"""Sampling one step's batch of episodes, and computing their advantages."""

import time
from dataclasses import dataclass, replace

from kernelgym.seeds import derive_seed
from trainers.config import Config
from trainers.rl.advantages import assign_credit, has_signal
from trainers.rl.rollout import Rollout, WaitTimes
from trainers.rl.rows import with_mask
from trainers.rl.task_sampler import TaskSampler
from trainers.run.checkpoints import TaskSamplerState
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.metrics import episode_metrics, prefixed
from trainers.types import Episode, Mask


@dataclass(frozen=True)
class Batch:
    """One step's episodes with their advantages, and the metrics of sampling them."""

    step: int
    episodes: list[Episode]
    dropped: list[Episode]  # groups with no signal, which are stored but not trained on
    metrics: dict[str, float]
    task_sampler: TaskSamplerState  # after this batch's tasks were taken


async def sample_batch(step: int, version: int, tasks: TaskSampler, rollout: Rollout, config: Config) -> Batch:
    """Play a group of episodes for each of the step's tasks, with the policy at `version`.

    With `algorithm.replace_rounds`, groups that have no signal are dropped, and new tasks take their place.
    """
    algorithm, size, started = config.algorithm, config.train.episodes_per_task, time.monotonic()
    rollout = replace(rollout, waits=(waits := WaitTimes()))
    kept, dropped, signals = list[Episode](), list[Episode](), list[bool]()
    for attempt in range(algorithm.replace_rounds + 1):
        if not (wanted := config.train.tasks_per_step - len(kept) // size):
            break
        seed = derive_seed(config.seed, "train", step, *[attempt] * bool(attempt))
        episodes = await rollout.run(await tasks.take(wanted), size, seed, version)
        tasks.filter.drop_unusable(episodes)
        InfraErrorLimit(config.train.max_infra_share, out_of=config.train.tasks_per_step * size).count(episodes)
        for start in range(0, len(episodes), size):
            group = [replace(episode, group=len(signals)) for episode in episodes[start : start + size]]
            group = assign_credit(group, config.reward, algorithm)
            tasks.observe(group)
            signals.append(has_signal(group, algorithm))
            if signals[-1] or not algorithm.replace_rounds:
                kept += group
            else:
                dropped += (with_mask(episode, [Mask.NO_SIGNAL] * len(episode.turns)) for episode in group)
    seconds, metrics = time.monotonic() - started, episode_metrics(kept + dropped, config.reward)
    metrics |= {"groups": len(kept) // size, "no_signal": signals.count(False) / len(signals)}
    metrics = prefixed("train", metrics) | {
        "tasks/unusable": len(tasks.filter.unusable),
        "time/rollout": seconds,
        "time/rollout_tokens_per_second": sum(len(t.reply_ids) for e in kept + dropped for t in e.turns) / seconds,
        "time/turn_generating": waits.generating / max(waits.turns, 1),
        "time/turn_grading": waits.grading / max(waits.turns, 1),
    }
    return Batch(step, kept, dropped, metrics, tasks.state())
