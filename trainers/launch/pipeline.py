"""The stages of `kernelgym train` and `sft`: open the run, check what RL needs, cold-start, run RL, and report."""

from contextlib import ExitStack, closing
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.pool.base import BasePool
from kernelgym.text import printable
from trainers import hf
from trainers.cluster.machines import Machines
from trainers.config import DEMONSTRATIONS, TINY, changed
from trainers.launch import preflight
from trainers.launch.hardware import plan_gpus
from trainers.launch.plan import Plan
from trainers.launch.pools import Pools
from trainers.launch.restarts import with_restarts
from trainers.learner.learner import Learner
from trainers.learner.ranks import open_ranks
from trainers.report import write_report
from trainers.report.summary import print_summary
from trainers.rl.envs import Envs, probe_env
from trainers.rl.loop import RlLoop, StalledError
from trainers.rl.rollout import Rollout
from trainers.rl.weight_sync import SYNCS
from trainers.run.checkpoints import Checkpoints, Progress
from trainers.run.folder import RunFolder
from trainers.run.monitor import Monitor
from trainers.sft.demonstrations import demonstrate
from trainers.sft.tool_demonstrations import demonstrate_opaque, opaque_chains_of
from trainers.sft.train import cold_start, starting_model
from trainers.types import SftExample


def run_training(plan: Plan) -> None:
    """Train, and then write the report and print the summary."""
    try:
        monitor = train(plan)
    except StalledError as error:
        write_report([plan.folder], report := plan.folder / "report.html")
        raise UserError(f"{error} {report} shows the episodes.") from None
    write_report([plan.folder], plan.folder / "report.html")
    print_summary(monitor.history, plan.folder, monitor.console)
    monitor.say(f"The run is in {plan.folder}")


def train(plan: Plan, pools: Pools | None = None, rl: bool = True) -> Monitor:
    """Run the stages that are not done yet. With `rl` false, stop after the cold start, which an ablation shares."""
    hf.silence_logs()
    with ExitStack() as stack:
        pools, gpus = pools or stack.enter_context(closing(Pools())), plan_gpus(plan.config)
        machines, pool = pools.machines(plan.config, gpus), pools.get(plan.config, gpus)
        return with_restarts(lambda plan: _stages(plan, machines, pool, rl), plan, machines)


def _stages(plan: Plan, machines: Machines, pool: BasePool, rl: bool) -> Monitor:
    config, checkpoints = plan.config, Checkpoints(plan.folder)
    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(config, plan.resumed)))
        progress = checkpoints.latest(config.train.tasks_per_step)
        monitor = stack.enter_context(Monitor(config, folder, folder.rewind(progress.step)))
        if plan.resumed and checkpoints.steps():
            monitor.say(f"Resuming {plan.folder} after step {progress.step}")
        if plan.needs_cold_start:
            examples = _examples(plan, pool, monitor)
            _preflight(plan, machines, pool, starting_model(examples, config), monitor)
            cold_start(examples, config, machines, monitor)
        if rl and (progress.step < config.train.steps or not monitor.has_logged(progress.step)):
            _rl_loop(plan, machines, pool, progress, monitor, stack).run()
    return monitor


def run_cold_start(plan: Plan) -> None:
    """Run the cold start alone. It opens a pool only if demonstrations must be graded."""
    hf.silence_logs()
    config, gpus = plan.config, plan_gpus(plan.config, serves=False)

    def stage(plan: Plan) -> Monitor:
        with closing(RunFolder(config, plan.resumed)) as folder, Monitor(config, folder, []) as monitor:
            if plan.needs_cold_start:
                cold_start(_examples(plan, pool, monitor), config, machines, monitor)
        return monitor

    with closing(Pools()) as pools:
        (machines := pools.machines(config, gpus)).check(plan.folder)
        pool = pools.get(config, gpus) if plan.needs_cold_start and config.sft.data == DEMONSTRATIONS else None
        monitor = with_restarts(stage, plan, machines)
    monitor.say(f"The checkpoint is in {plan.folder / 'checkpoints' / 'step-0'}")


def _examples(plan: Plan, pool: BasePool | None, monitor: Monitor) -> list[SftExample]:
    config = plan.config
    if not (pool and config.sft.data == DEMONSTRATIONS):
        return plan.examples
    monitor.say(f"Writing {config.sft.demonstrations} demonstrations, with the grader's feedback")
    if opaque_chains_of(plan.train_tasks):
        return demonstrate_opaque(plan.train_tasks, pool, plan.prompts, config)
    return list(map(SftExample, demonstrate(plan.train_tasks, pool, plan.prompts, config)))


def _preflight(plan: Plan, machines: Machines, pool: BasePool, model: str, monitor: Monitor) -> None:
    policy = plan.config.policy
    chat = hf.load_chat(model, policy)
    if probe_env(plan.config, plan.prompts)[0]:
        chat.require_tools()
    if plan.config.sft.data != DEMONSTRATIONS:  # those were written with the graders, on the run's own tasks
        task = preflight.check_graders(plan, pool, chat)
        monitor.say(f"The graders pass a known good kernel, and can grade the task '{printable(task.name)}'.")
    if policy.engine == "vllm" and not (policy.model == TINY and policy.vllm.urls):  # no running server has it yet
        monitor.say("Trying vLLM, an update and its transfer before the cold start")
        preflight.check_vllm(plan, machines, model, chat)


def _rl_loop(
    plan: Plan, machines: Machines, pool: BasePool, progress: Progress, monitor: Monitor, stack: ExitStack
) -> RlLoop:
    """Start the learner and the sampler from the newest checkpoint. `stack` closes them."""
    config, checkpoints = plan.config, Checkpoints(plan.folder, plan.config.train.keep_checkpoints)
    origin = str(checkpoints.path(0)) if config.sft.data else config.policy.model
    start = str(checkpoints.path(progress.step)) if progress.step else origin
    ranks = open_ranks(config, machines)
    learner = Learner(stack.enter_context(closing(ranks)), config, start, origin, pads=bool(machines.gpus.train))
    if progress.step and not learner.restore(Path(start)):
        monitor.say(f"{start} holds no state of the optimiser, so that starts anew.")
    # The run's own checkpoint holds its template, whatever has become of the file since.
    stored = config if start == config.policy.model else changed(config, "policy", chat_template=None)
    chat = hf.load_chat(start, stored.policy)
    weight_sync = SYNCS[config.policy.engine](learner, chat, config, machines)
    stack.callback(weight_sync.close)
    policy, envs = weight_sync.policy, stack.enter_context(closing(Envs(config)))
    rollout = Rollout(policy, pool, plan.prompts, config.env.max_turns, policy.cohort(config.policy), envs)
    return RlLoop(plan, machines, learner, weight_sync, chat, rollout, checkpoints, monitor, progress)
