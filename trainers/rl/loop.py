"""The RL loop. `RlLoop._run_steps` names the stages of a step, in order."""

import asyncio
import gc
import logging
import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from kernelgym.errors import InfraError, UserError
from kernelgym.seeds import derive_seed
from trainers.chat import ChatFormat
from trainers.cluster.machines import Machines
from trainers.launch.plan import Plan
from trainers.learner.learner import Learner
from trainers.learner.packing import packed_tokens
from trainers.learner.ranks import RanksLostError
from trainers.rl.batch import Batch, sample_batch
from trainers.rl.diagnosis import diagnose_masks, diagnose_stall
from trainers.rl.rollout import Rollout
from trainers.rl.rows import MaskedEpisode, apply_masks
from trainers.rl.task_filter import TaskFilter
from trainers.rl.task_sampler import TaskSampler
from trainers.rl.weight_sync import NoDirectTransferError, WeightSync
from trainers.run.busy import advise, busy_shares
from trainers.run.checkpoints import Checkpoints, Progress
from trainers.run.episodes import save_episodes
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.metrics import episode_metrics, mask_metrics, prefixed
from trainers.run.monitor import Monitor
from trainers.run.signals import StopRequest, deferred_stop
from trainers.types import Row

log = logging.getLogger(__name__)
Metrics = dict[str, float]
COLLECT_EVERY = 50_000  # new objects
SWITCH_SECONDS = 0.1
_SHOWN = ("reward", "correct", "fast@1.2", "hack")


class StalledError(UserError):
    """Several steps in a row had nothing to learn from."""


@dataclass
class RlLoop:
    """Trains a policy from `progress` up to `train.steps`, on one event loop."""

    plan: Plan
    machines: Machines
    learner: Learner
    weight_sync: WeightSync
    chat: ChatFormat
    rollout: Rollout
    checkpoints: Checkpoints
    monitor: Monitor
    progress: Progress  # the last step whose update is complete
    _can_save: bool = True  # False during an update or a save, which a failure may leave half done
    _stalls: list[str] = field(default_factory=list)  # why each of the latest steps had nothing to learn from
    _advice: set[str] = field(default_factory=set)  # that has been given

    def __post_init__(self) -> None:
        config = self._config = self.plan.config
        self._filter = TaskFilter(self.rollout.pool, self.rollout.policy, self.rollout.prompts)
        self._tasks = TaskSampler(self.plan.train_tasks, self._filter, config, self.progress.task_sampler)

    def run(self) -> None:
        """Run the remaining steps. After an error or a signal, save the last complete step if that is possible."""
        with deferred_stop() as stop, _tuned_interpreter():
            try:
                asyncio.run(self._run_steps(stop))
            except KeyboardInterrupt:  # a second Ctrl-C, which does not wait for a save
                raise
            except (RanksLostError, NoDirectTransferError):  # the run may start again
                with suppress(InfraError):  # after a failed transfer, the ranks may still be able to save
                    self._save_if_behind()
                stop.check()
                raise
            except BaseException:
                self._save_before_exit()
                raise
        if skipped := len(self._filter.unusable):
            self.monitor.say(f"Skipped {skipped} unusable tasks of the {len(self._filter.tried)} that came up.")

    async def _run_steps(self, stop: StopRequest) -> None:
        """Sample, update, save, sync weights, evaluate and log. A signal never interrupts an update or a save."""
        train = self._config.train
        next_batch: Batch | None = None  # with train.overlap, sampled during the previous update
        await stop.interruptible(self._sync_evaluate_log())  # for step 0, or for the step that a resume follows
        with self.monitor.progress("RL", train.steps) as advance:
            for step in range(self.progress.step + 1, train.steps + 1):
                started, last = time.monotonic(), step == train.steps
                self.machines.check()  # a node may have joined
                batch, next_batch = next_batch or await stop.interruptible(self._sample(step, step - 1)), None
                if train.overlap and not last:
                    with ThreadPoolExecutor(1) as thread:
                        update = thread.submit(self._update, batch)
                        next_batch = await stop.interruptible(self._sample(step + 1, step - 1))
                    update.result()
                else:
                    await stop.interruptible(self.weight_sync.engine.sleep())
                    self._update(batch)
                if last or step % train.save_every == 0:
                    self._save()
                metrics = await stop.interruptible(self._sync_evaluate_log(started))
                advance(step, "  ".join(f"{k} {metrics[f'train/{k}']:.2f}" for k in _SHOWN if f"train/{k}" in metrics))
                if len(self._stalls) == train.max_empty_steps and not last:
                    stalled = f"{len(self._stalls)} steps in a row had nothing to learn from (train.max_empty_steps)."
                    raise StalledError(f"{stalled} {self._stalls[-1]}")

    async def _sample(self, step: int, policy_version: int) -> Batch:
        """Play and grade a step's episodes, and compute their advantages with `rl/advantages.py`."""
        return await sample_batch(step, policy_version, self._tasks, self.rollout, self._config)

    def _update(self, batch: Batch) -> None:
        """Mask the batch, store its episodes, and train on the rows that are left."""
        metrics = dict(batch.metrics)
        with _timed(metrics, "update"):
            with _timed(metrics, "score"):
                masked, mask_shares = self._mask(batch)
            self._diagnose(batch, masked)
            episodes = sorted([one.episode for one in masked] + batch.dropped, key=lambda episode: episode.group)
            save_episodes(self.plan.folder, f"train-{batch.step}", episodes)
            self._can_save = False
            metrics |= mask_shares | self._optimise([row for one in masked for row in one.rows], batch.step)
            metrics["time/peak_memory_gb"] = self.learner.peak_memory_gb()
            self.learner.release_memory()
        self.progress = Progress(step=batch.step, task_sampler=batch.task_sampler, metrics=metrics)
        self._can_save = True

    def _mask(self, batch: Batch) -> tuple[list[MaskedEpisode], Metrics]:
        """Compute the learner's log-probabilities of every turn, and from them the masks and the training rows."""
        config, version = self._config, batch.step - 1
        turns = [turn for episode in batch.episodes for turn in episode.turns]
        scored = self.learner.score([Row(turn.prompt_ids, turn.reply_ids) for turn in turns])
        logprobs = (turn.logprobs for turn in scored)
        draws = random.Random(derive_seed(derive_seed(config.seed, "train", batch.step), "prs"))
        masked = [apply_masks(e, list(islice(logprobs, len(e.turns))), version, config, draws) for e in batch.episodes]
        metrics = mask_metrics(masked, version, config.algorithm.tis)
        if turns:
            metrics["entropy"] = sum(turn.entropy for turn in scored) / sum(len(turn.reply_ids) for turn in turns)
        return masked, prefixed("train", metrics)

    def _diagnose(self, batch: Batch, masked: list[MaskedEpisode]) -> None:
        """Warn if the batch has little or nothing to learn from, and count the empty steps in a row."""
        stall = diagnose_stall(masked, batch.dropped, self._config)
        self._stalls = [*self._stalls, stall] if stall else []
        if stall:
            log.warning("Step %d has nothing to learn from, so its update is skipped. %s", batch.step, stall)
        elif advice := diagnose_masks(masked, self._config):
            log.warning("Step %d: %s", batch.step, advice)

    def _optimise(self, rows: list[Row], step: int) -> Metrics:
        if self._config.algorithm.kl and rows:
            reference = self.learner.score(rows, reference=True)
            rows = [replace(row, reference_logprobs=old.logprobs) for row, old in zip(rows, reference, strict=True)]
        started, seed = time.monotonic(), derive_seed(self._config.seed, "minibatches", step)
        metrics = prefixed("train", self.learner.update(rows, seed) | {"skipped": float(not rows)})
        seconds, tokens = time.monotonic() - started, packed_tokens(rows)
        metrics |= {"train/packed_share": tokens / sum(row.tokens for row in rows)} if rows else {}
        return metrics | {"time/update_tokens_per_second": tokens / seconds}

    def _save(self) -> None:
        self._can_save = False  # a failure may leave the ranks in the middle of a collective
        with _timed(self.progress.metrics, "save"), self.checkpoints.new(self.progress) as folder:
            self.learner.save(folder)
            self.chat.save(folder)
        self._can_save = True

    async def _sync_evaluate_log(self, started: float | None = None) -> Metrics:
        """Send the weights to the sampler, evaluate if that is due, and log the step. A resumed run starts here."""
        config, step, metrics = self._config, self.progress.step, dict(self.progress.metrics)
        logged, every = self.monitor.has_logged(step), config.eval.every
        with _timed(metrics, "sync"):
            metrics |= await self.weight_sync.push()
        if not logged and (step == 0 or step >= config.train.steps or (every and step % every == 0)):
            with _timed(metrics, "eval"):
                metrics |= await self._evaluate(step)
        elif step == 0:  # the run's count of unusable tasks includes the held-out ones
            await self._filter.usable(self.plan.eval_tasks)
        costs, sampler_seconds = (
            prefixed("pool", self.rollout.pool.metrics()),
            self.weight_sync.engine.take_busy_seconds(),
        )
        if started:
            costs["time/step"] = time.monotonic() - started
            costs |= busy_shares(metrics | costs, sampler_seconds)
        if not logged:
            self.monitor.log(step, metrics | costs)
            self._advise()
        return metrics

    def _advise(self) -> None:
        seen, advice = advise(self.monitor.history, self.machines.gpus, self._config) or ("", "")
        if advice and advice not in self._advice:
            self._advice.add(advice)
            self.monitor.say(f"{seen} {advice}")

    async def _evaluate(self, step: int) -> Metrics:
        if not (tasks := await self._filter.usable(self.plan.eval_tasks)):
            return {}
        config, rollout = self._config, self.rollout.for_evaluation(self._config)
        self.monitor.say(f"Evaluating step {step} on {len(tasks)} held-out tasks")
        episodes = await rollout.run(
            tasks, config.eval.samples, derive_seed(config.seed, "eval"), step, config.eval.top_p
        )
        save_episodes(self.plan.folder, f"eval-{step}", episodes)
        self._filter.drop_unusable(episodes)
        InfraErrorLimit(config.train.max_infra_share).count(episodes)
        return prefixed("eval", episode_metrics(episodes, config.reward))

    def _save_if_behind(self) -> None:
        if self._can_save and self.progress.step > self.checkpoints.last_step():
            self._save()

    def _save_before_exit(self) -> None:
        try:
            self._save_if_behind()
        except InfraError as error:
            log.warning("Step %d could not be saved. %s", self.progress.step, error)
        step = self.checkpoints.last_step()
        self.monitor.say(f"Stopped. With --resume, the run in {self.plan.folder} goes on after step {step}.")


@contextmanager
def _tuned_interpreter() -> Iterator[None]:
    """Collect garbage and switch threads less often.

    Parsing a reply makes thousands of short-lived objects, and each of hundreds of episodes has a thread that would
    otherwise wake every few milliseconds to ask for its turn.
    """
    thresholds, interval = gc.get_threshold(), sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(COLLECT_EVERY, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(interval)


@contextmanager
def _timed(metrics: Metrics, name: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    metrics[f"time/{name}"] = time.monotonic() - started
