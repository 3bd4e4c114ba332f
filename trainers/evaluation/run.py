"""`kernelgym eval`: playing episodes for each model, storing them in parts as they finish, and writing the results."""

import hashlib
import json
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernelgym.envs.dialogue import Dialogue
from kernelgym.errors import UserError
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks import Task
from rewards.scores import ScoreConfig
from rewards.verdict import Verdict
from trainers.cluster.machines import Machines
from trainers.config import changed
from trainers.evaluation.plan import EvalPlan
from trainers.evaluation.results import Results
from trainers.evaluation.sampler import open_rollout, sampling_gpus
from trainers.launch.placement import GpuPlan
from trainers.launch.plan import prompts_for
from trainers.launch.pools import Pools
from trainers.report import save_figure, write_report
from trainers.rl.rollout import wait_for_verdicts
from trainers.rl.task_filter import TaskFilter
from trainers.run.concurrency import gather_or_cancel
from trainers.run.disk import atomic, write_atomically
from trainers.run.episodes import StoredEpisode, episode_files, read_episodes, save_episodes
from trainers.run.folder import RunFolder
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.metrics import episode_metrics
from trainers.run.monitor import Monitor
from trainers.run.signals import run_interruptibly
from trainers.types import Episode, StopReason, Turn

AT_ONCE = 512  # episodes
PART = 32  # episodes in a stored part, unless they must all take turns with the grader
Play = Callable[[Sequence[Task]], Awaitable[list[Episode]]]
Graded = dict[tuple[str, str], Verdict]  # by the hash of the task and the text of the solution


def run_evaluation(plan: EvalPlan) -> None:
    results, monitor = evaluate(plan)
    write_report([plan.folder], plan.folder / "report.html")
    save_figure(plan.folder, plan.folder / "results.png")
    results.show(monitor.console)
    monitor.say(f"The results are in {plan.folder}. Its samples.csv has a row for each sample.")


def evaluate(plan: EvalPlan, pools: Pools | None = None) -> tuple[Results, Monitor]:
    config, results, gpus = plan.config, Results(plan.config.grader), sampling_gpus(plan.config)
    with ExitStack() as stack:
        pools = pools or stack.enter_context(closing(Pools()))
        folder = stack.enter_context(closing(RunFolder(config, plan.resumed)))
        _check_same_inputs(plan)
        monitor = stack.enter_context(Monitor(config, folder, folder.rewind_metrics(max(plan.models))))
        for step, model in plan.models.items():
            if step not in episode_files(plan.folder, "eval"):
                graded = _grade_other_languages(plan, pools, gpus)
                machines, pool = pools.machines(config, gpus), pools.get(config, gpus)
                run_interruptibly(_sample(step, model, plan, machines, pool, monitor, graded))
            episodes = list(read_episodes(episode_files(plan.folder, "eval")[step]))
            results.add(episodes, step, config.seed, len(plan.tasks), plan.solution_files)
            if not monitor.has_logged(step):
                monitor.log(step, metrics_line(episodes, config.reward))
        results.write(plan.folder)
    return results, monitor


def _check_same_inputs(plan: EvalPlan) -> None:
    """Refuse to resume if the tasks or solutions have changed, since the config names them only by path."""
    digest = hashlib.sha256(json.dumps([[task.hash for task in plan.tasks], plan.solutions]).encode()).hexdigest()
    if not (file := plan.folder / "inputs.sha256").exists():
        write_atomically(file, digest)
    elif file.read_text() != digest:
        raise UserError(f"The tasks or solutions have changed since {plan.folder} was filled. Choose another run.dir.")


def metrics_line(stored: Sequence[StoredEpisode], scoring: ScoreConfig) -> dict[str, float]:
    """Return the metrics that training would log, without token counts, since not every policy has tokens."""
    episodes = [episode.as_episode() for episode in stored]
    return {f"eval/{k}": v for k, v in episode_metrics(episodes, scoring).items() if not k.endswith("_tokens")}


def _grade_other_languages(plan: EvalPlan, pools: Pools, gpus: GpuPlan) -> Graded:
    """Grade the ready solutions that need another backend than the config's. A pool has one, so they go first."""
    ready = [(task, text) for task in plan.tasks for text in plan.solutions.get(task.hash, ())]
    graded: Graded = {}
    for backend in sorted(set(plan.other_backends.values())):
        pool = pools.get(changed(plan.config, "grader", backend=backend), gpus)
        own = [(task, text) for task, text in ready if plan.other_backends.get(text) == backend]
        for at in range(0, len(own), AT_ONCE):
            graded |= run_interruptibly(_grade(own[at : at + AT_ONCE], pool))
    return graded


async def _grade(ready: Sequence[tuple[Task, str]], pool: BasePool) -> Graded:
    verdicts = await wait_for_verdicts([pool.submit(task, text, evaluation=True) for task, text in ready])
    return {(task.hash, text): verdict for (task, text), verdict in zip(ready, verdicts, strict=True)}


async def _sample(
    step: int, model: str, plan: EvalPlan, machines: Machines, pool: BasePool, monitor: Monitor, graded: Graded
) -> None:
    config, parts = plan.config, _Parts(plan, step, monitor)
    if plan.solutions:
        await parts.fill(partial(_grade_ready, plan, pool, graded), TaskFilter(pool), PART // 8, AT_ONCE // PART)
        return
    async with open_rollout(model, plan, machines, pool) as rollout:

        def play(tasks: Sequence[Task]) -> Awaitable[list[Episode]]:
            seed = derive_seed(config.seed, "eval", *(task.hash for task in tasks))
            return rollout.run(tasks, config.eval.samples, seed, step, config.eval.top_p)

        episodes = max(PART, rollout.cohort or AT_ONCE)
        size, workers = max(episodes // config.eval.samples, 1), max(AT_ONCE // max(episodes, config.eval.samples), 1)
        await parts.fill(play, TaskFilter(pool, rollout.policy, plan.prompts), size, workers)


async def _grade_ready(plan: EvalPlan, pool: BasePool, graded: Graded, tasks: Sequence[Task]) -> list[Episode]:
    ready = [(task, text) for task in tasks for text in plan.solutions.get(task.hash, [""])]
    found = graded | await _grade([(task, text) for task, text in ready if (task.hash, text) not in graded], pool)
    verdicts, others = [found[task.hash, text] for task, text in ready], plan.other_backends
    # Each is stored as a reply to the task's prompt, so that `export` can make a chat of it.
    prompts = {name: prompts_for(changed(plan.config, "grader", backend=name)) for name in set(others.values())}
    dialogues = (Dialogue(task, pool, prompts.get(others.get(text, ""), plan.prompts), 1) for task, text in ready)
    return [
        Episode(dialogue.task, 0, (Turn((), (), (), StopReason.END, 0, dialogue.observation, text, verdict),))
        for dialogue, (_, text), verdict in zip(dialogues, ready, verdicts, strict=True)
    ]


class _Parts:
    """One model's episodes, stored in parts in `unfinished-STEP/` until all tasks are done, so that it can resume."""

    def __init__(self, plan: EvalPlan, step: int, monitor: Monitor) -> None:
        self._plan, self._step, self._monitor = plan, step, monitor
        self._folder = plan.folder / f"unfinished-{step}"
        self._places = {task.hash: place for place, task in enumerate(plan.tasks)}
        self._failed: list[Episode] = []  # stored only at the end, so that a run that stops tries their tasks again
        total = sum(len(plan.solutions.get(task.hash, [""])) for task in plan.tasks)
        total *= 1 if plan.solutions else plan.config.eval.samples
        self._infra_errors = InfraErrorLimit(plan.config.train.max_infra_share, out_of=total)
        self._done = {episode.task_hash for file in self._files() for episode in read_episodes(file)}

    async def fill(self, play: Play, task_filter: TaskFilter, size: int, workers: int) -> None:
        tasks = self._plan.tasks
        parts = ([t for t in tasks[at : at + size] if t.hash not in self._done] for at in range(0, len(tasks), size))
        title = f"Step {self._step}" if len(self._plan.models) > 1 else "Tasks"
        with self._monitor.progress(title, len(tasks)) as advance:
            await gather_or_cancel(self._worker(parts, play, task_filter, advance) for _ in range(workers))
        self._store(self._failed)
        if not self._files():
            raise UserError(f"None of the {len(tasks)} tasks is usable.")
        joined = self._plan.folder / "episodes" / f"eval-{self._step}.jsonl"
        with atomic(joined) as unfinished, unfinished.open("wb") as output:
            output.writelines(file.read_bytes() for file in self._files())
        shutil.rmtree(self._folder)

    async def _worker(
        self, parts: Iterator[list[Task]], play: Play, task_filter: TaskFilter, advance: Callable[[int, str], None]
    ) -> None:
        for part in filter(None, parts):
            if tasks := await task_filter.usable(part):
                self._take([replace(episode, group=self._places[episode.task.hash]) for episode in await play(tasks)])
            self._done.update(task.hash for task in part)
            advance(len(self._done), "")

    def _take(self, episodes: list[Episode]) -> None:
        failed = {episode.group for episode in episodes if episode.has_infra_error}
        self._store([episode for episode in episodes if episode.group not in failed])
        self._failed += (episode for episode in episodes if episode.group in failed)
        self._infra_errors.count(episodes)

    def _store(self, episodes: list[Episode]) -> None:
        if episodes:
            save_episodes(self._folder, f"part-{episodes[0].group}", episodes)

    def _files(self) -> list[Path]:
        return list(episode_files(self._folder, "part").values())
