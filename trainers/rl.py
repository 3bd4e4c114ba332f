"""The RL loop: episodes, one update, a checkpoint, weights to the sampler, an evaluation, a line of metrics."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from kernelgym.errors import InfraError, UserError
from kernelgym.seeds import derive_seed
from trainers.batch import Batch, sample_batch
from trainers.chat import ChatFormat
from trainers.checkpoints import Checkpoints, Progress
from trainers.diagnosis import diagnose, diagnose_stall
from trainers.episode_files import save_episodes
from trainers.feed import Feed
from trainers.learn import judge_batch, update_policy
from trainers.learner.learner import Learner
from trainers.metrics import episode_metrics
from trainers.monitor import Monitor
from trainers.plan import Plan
from trainers.policies.base import TrainedEngine
from trainers.rollout import Rollout
from trainers.screen import Screen
from trainers.stopping import stop

log = logging.getLogger(__name__)
_SHOWN = ("reward", "correct", "fast@1.2", "hack")


class StalledError(UserError):
    """Several steps in a row had nothing to learn from."""


@dataclass
class RlLoop:
    plan: Plan
    learner: Learner
    engine: TrainedEngine
    chat: ChatFormat
    rollout: Rollout
    checkpoints: Checkpoints
    monitor: Monitor
    progress: Progress  # the last step whose update is complete
    _whole: bool = True  # False while the learner is between two steps
    _stalls: list[str] = field(default_factory=list)  # why each of the latest steps had nothing to learn from

    def __post_init__(self) -> None:
        config = self._config = self.plan.config
        self._screen = Screen(self.rollout.pool, self.rollout.policy, self.rollout.prompts)
        self._feed = Feed(self.plan.train_tasks, self._screen, config.seed, config.tasks.curriculum, self.progress.feed)

    def run(self) -> None:
        """Whatever ends it early, the last complete step is saved if it can be."""
        with stop.deferred():
            try:
                self._loop()
            except KeyboardInterrupt:  # the second one, which does not wait
                raise
            except BaseException:
                self._save_on_the_way_out()
                raise
        if skipped := len(self._screen.unusable):
            self.monitor.say(f"Skipped {skipped} unusable tasks of the {len(self._screen.tried)} that came up.")

    def _loop(self) -> None:
        train, ahead = self._config.train, None
        self._finish_step()
        with self.monitor.progress("RL", train.steps) as advance:
            for step in range(self.progress.step + 1, train.steps + 1):
                started = time.monotonic()
                batch, ahead = ahead or self._sample(step, step - 1), None
                if train.overlap and step < train.steps:
                    with ThreadPoolExecutor(1) as beside:
                        learning = beside.submit(self._learn, batch)
                        ahead = self._sample(step + 1, step - 1)
                    learning.result()
                else:
                    stop.run(self.engine.sleep())
                    self._learn(batch)
                metrics = self._finish_step(started)
                advance(step, "  ".join(f"{k} {metrics[f'train/{k}']:.2f}" for k in _SHOWN if f"train/{k}" in metrics))
                if len(self._stalls) == train.max_empty_steps and step < train.steps:
                    raise StalledError(
                        f"{len(self._stalls)} steps in a row had nothing to learn from (train.max_empty_steps). "
                        + self._stalls[-1]
                    )

    def _sample(self, step: int, version: int) -> Batch:
        return stop.run(sample_batch(step, version, self._feed, self._screen, self.rollout, self._config))

    def _learn(self, batch: Batch) -> None:
        metrics = dict(batch.metrics)
        with _timed(metrics, "update"):
            judged, measured = judge_batch(batch, self.learner, self._config)
            stall = diagnose_stall(judged, batch.dropped, self._config)
            self._stalls = [*self._stalls, stall] if stall else []
            if stall:
                log.warning("Step %d has nothing to learn from, so its update is skipped. %s", batch.step, stall)
            elif found := diagnose(judged, self._config):
                log.warning("Step %d: %s", batch.step, found[1])
            episodes = sorted([one.episode for one in judged] + batch.dropped, key=lambda episode: episode.group)
            save_episodes(self.plan.folder, f"train-{batch.step}", episodes)
            self._whole = False
            metrics |= measured | update_policy(judged, batch.step, self.learner, self._config)
            metrics["time/peak_memory_gb"] = self.learner.peak_memory_gb()
            self.learner.release_memory()
        self.progress, self._whole = Progress(step=batch.step, feed=batch.feed, metrics=metrics), True

    def _finish_step(self, started: float | None = None) -> dict[str, float]:
        """All that follows an update. A resumed run starts here, and does what is left of it."""
        config, step, metrics = self._config, self.progress.step, dict(self.progress.metrics)
        last, logged = step >= config.train.steps, self.monitor.has_logged(step)
        if started and (last or step % config.train.save_every == 0):
            with _timed(metrics, "save"):
                self._save()
        stop.check()
        with _timed(metrics, "sync"):
            metrics |= stop.run(self.engine.update())
        if not logged and (last or not step or (config.eval.every and step % config.eval.every == 0)):
            with _timed(metrics, "eval"):
                metrics |= stop.run(self._evaluate(step))
        elif not step:  # the run's counts include these tasks
            stop.run(self._screen.usable(self.plan.eval_tasks))
        if not logged:
            metrics |= {f"pool/{key}": value for key, value in self.rollout.pool.metrics().items()}
            self.monitor.log(step, metrics | ({"time/step": time.monotonic() - started} if started else {}))
        return metrics

    async def _evaluate(self, step: int) -> dict[str, float]:
        if not (tasks := await self._screen.usable(self.plan.eval_tasks)):
            return {}
        config = self._config
        self.monitor.say(f"Evaluating step {step} on {len(tasks)} held-out tasks")
        seed = derive_seed(config.seed, "eval")
        episodes = await self.rollout.for_evaluation(config).run(
            tasks, config.eval.samples, seed, step, config.eval.top_p
        )
        save_episodes(self.plan.folder, f"eval-{step}", episodes)
        self._screen.review(episodes, config.train.max_infra_share)
        return {f"eval/{key}": value for key, value in episode_metrics(episodes, config.reward).items()}

    def _save(self) -> None:
        self._whole = False  # ranks may be left in the middle of a collective
        with self.checkpoints.new(self.progress) as folder:
            self.learner.save(folder)
            self.chat.save(folder)
        self._whole = True

    def _save_on_the_way_out(self) -> None:
        if self._whole and self.progress.step > max(self.checkpoints.steps(), default=0):
            try:
                self._save()
            except InfraError as error:
                log.warning("Step %d could not be saved. %s", self.progress.step, error)
        step = max(self.checkpoints.steps(), default=0)
        self.monitor.say(f"Stopped. With --resume, the run in {self.plan.folder} goes on after step {step}.")


@contextmanager
def _timed(metrics: dict[str, float], name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    metrics[f"time/{name}"] = time.monotonic() - started
