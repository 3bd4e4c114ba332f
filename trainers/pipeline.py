"""A whole run, from its plan to its summary."""

import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from kernelgym.errors import UserError
from kernelgym.pool.pool import Pool
from kernelgym.text import printable
from trainers import hf, preflight
from trainers.chat import ChatFormat
from trainers.checkpoints import Checkpoints, Progress
from trainers.config import DEMONSTRATIONS, TINY, changed
from trainers.demonstrations import demonstrate
from trainers.gpu_plan import GpuPlan
from trainers.hardware import settle_gpus
from trainers.learner.learner import Learner
from trainers.learner.ranks import open_ranks
from trainers.monitor import Monitor
from trainers.plan import Plan
from trainers.policies.base import TrainedEngine
from trainers.policies.in_process import InProcessEngine
from trainers.policies.tokens import TokenPolicy
from trainers.policies.vllm import VllmEngine
from trainers.pools import Pools
from trainers.records import Lesson
from trainers.report import write_report
from trainers.rl import RlLoop, StalledError
from trainers.rollout import Rollout
from trainers.run_folder import RunFolder
from trainers.sft import cold_start, starting_model
from trainers.summary import print_summary, summarise


def run_training(plan: Plan) -> None:
    try:
        monitor = train(plan)
    except StalledError as error:
        write_report([plan.folder], report := plan.folder / "report.html")
        raise UserError(f"{error} {report} shows the episodes.") from None
    summary = summarise(monitor.history, plan.folder)
    write_report([plan.folder], plan.folder / "report.html")
    print_summary(summary, monitor.console)
    monitor.say(f"The run is in {plan.folder}")


def train(plan: Plan, pools: Pools | None = None, rl: bool = True) -> Monitor:
    """Without `rl`, it stops after the cold start, which other runs go on from."""
    hf.quieten()
    config, gpus = plan.config, settle_gpus(plan.config)
    checkpoints = Checkpoints(plan.folder, config.train.keep_checkpoints)
    with ExitStack() as stack:
        pool = (pools or stack.enter_context(closing(Pools()))).get(config, gpus)
        folder = stack.enter_context(closing(RunFolder(config, plan.resumed)))
        progress = checkpoints.latest(config.train.tasks_per_step)
        monitor = stack.enter_context(Monitor(config, folder, folder.rewind(progress.step)))
        if plan.resumed and checkpoints.steps():
            monitor.say(f"Resuming {plan.folder} after step {progress.step}")
        if plan.needs_cold_start:
            lessons = _lessons(plan, pool, monitor)
            _preflight(plan, gpus, pool, starting_model(lessons, config), monitor)
            cold_start(lessons, config, gpus, folder, monitor)
        if rl and (progress.step < config.train.steps or not monitor.has_logged(progress.step)):
            _rl_loop(plan, gpus, pool, checkpoints, progress, monitor, stack).run()
    return monitor


def run_cold_start(plan: Plan) -> None:
    hf.quieten()
    config, gpus = plan.config, settle_gpus(plan.config, serves=False)
    with ExitStack() as stack:
        needs_grader = plan.needs_cold_start and config.sft.data == DEMONSTRATIONS
        pool = stack.enter_context(closing(Pools())).get(config, gpus) if needs_grader else None
        folder = stack.enter_context(closing(RunFolder(config, plan.resumed)))
        monitor = stack.enter_context(Monitor(config, folder, []))
        if plan.needs_cold_start:
            cold_start(_lessons(plan, pool, monitor), config, gpus, folder, monitor)
    monitor.say(f"The checkpoint is in {plan.folder / 'checkpoints' / 'step-0'}")


def _lessons(plan: Plan, pool: Pool | None, monitor: Monitor) -> list[Lesson]:
    config = plan.config
    if not (pool and config.sft.data == DEMONSTRATIONS):
        return plan.lessons
    monitor.say(f"Writing {config.sft.demonstrations} demonstrations, with the grader's feedback")
    return list(map(Lesson, demonstrate(plan.train_tasks, pool, plan.prompts, config)))


def _preflight(plan: Plan, gpus: GpuPlan, pool: Pool, model: str, monitor: Monitor) -> None:
    policy = plan.config.policy
    chat = hf.load_chat(model, policy)
    if plan.config.sft.data != DEMONSTRATIONS:  # those were written with the graders, on the run's own tasks
        task = preflight.check_graders(plan, pool, chat)
        monitor.say(f"The graders pass a known good kernel, and can grade the task '{printable(task.name)}'.")
    if policy.engine == "vllm" and not (policy.model == TINY and policy.vllm.urls):  # no running server has it yet
        monitor.say("Trying vLLM, an update and its transfer before the cold start")
        preflight.check_vllm(plan, gpus, model, chat)


def _rl_loop(
    plan: Plan,
    gpus: GpuPlan,
    pool: Pool,
    checkpoints: Checkpoints,
    progress: Progress,
    monitor: Monitor,
    stack: ExitStack,
) -> RlLoop:
    config = plan.config
    origin = str(checkpoints.path(0)) if config.sft.data else config.policy.model
    start = str(checkpoints.path(progress.step)) if progress.step else origin
    ranks = open_ranks(config, gpus, plan.folder)
    learner = Learner(stack.enter_context(closing(ranks)), config, start, origin, pads=bool(gpus.train))
    if progress.step and not learner.restore(Path(start)):
        monitor.say(f"{start} holds no state of the optimiser, so that starts anew.")
    # The run's own checkpoint holds its template, whatever has become of the file since.
    stored = config if start == config.policy.model else changed(config, "policy", chat_template=None)
    chat = hf.load_chat(start, stored.policy)
    engine = stack.enter_context(closing(_engine(plan, gpus, learner, chat)))
    policy = TokenPolicy(engine, chat, config.policy.max_reply_tokens, gpus.sampler_shares_with_grader)
    rollout = Rollout(policy, pool, plan.prompts, config.env.max_turns, policy.cohort(config.policy))
    return RlLoop(plan, learner, engine, chat, rollout, checkpoints, monitor, progress)


def _engine(plan: Plan, gpus: GpuPlan, learner: Learner, chat: ChatFormat) -> TrainedEngine:
    config = plan.config
    if config.policy.engine == "vllm":
        return VllmEngine(learner, chat, config.policy, gpus, plan.folder)

    def latest() -> Any:
        """A copy, unless the learner's own model is here and holds still while episodes are sampled."""
        if learner.model and not config.train.overlap:
            return learner.model
        learner.export(folder := plan.folder.absolute() / "sampler-weights")
        model = hf.load_model(str(folder), hf.DTYPES[config.policy.precision])
        shutil.rmtree(folder)
        return model.to(torch.device("cuda", gpus.train[0])) if gpus.train else model

    return InProcessEngine(latest, chat.stop_ids, config.policy)
