"""`kernelgym optimize`: rounds of episodes on one task, each round starting from the best kernel so far."""

from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from kernelgym.errors import UserError
from kernelgym.grader.extract import extract_code
from kernelgym.grader.parse import read_source
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from rewards.verdict import Status, Verdict
from trainers.evaluation.plan import EvalPlan
from trainers.evaluation.sampler import open_rollout, sampling_gpus
from trainers.launch.placement import GpuPlan
from trainers.launch.pools import Pools
from trainers.report import write_report
from trainers.rl.envs import probe_env
from trainers.rl.task_filter import TaskFilter
from trainers.run.disk import write_atomically
from trainers.run.episodes import save_episodes
from trainers.run.folder import RunFolder
from trainers.run.infra_errors import InfraErrorLimit
from trainers.run.metrics import episode_metrics, prefixed
from trainers.run.monitor import Monitor
from trainers.run.signals import run_interruptibly

FINALISTS = 5
Kernels = dict[str, Verdict]  # correct ones, by their code


def run_search(plan: EvalPlan, rounds: int, out: Path) -> bool:
    """Search, grade the best kernels again, and write the winner to `out`. Returns whether one beat the reference."""
    config, (task,), gpus = plan.config, plan.tasks, sampling_gpus(plan.config)
    with ExitStack() as stack:
        pools = stack.enter_context(closing(Pools()))
        pool = pools.get(config, gpus)
        if (verdict := pool.submit(task, "").result()).status is Status.TASK_ERROR:
            raise UserError(verdict.feedback)
        monitor = stack.enter_context(Monitor(config, stack.enter_context(closing(RunFolder(config))), []))
        kernels = run_interruptibly(_search(plan, rounds, gpus, pool, monitor))
        # The best of many may owe its place to lucky timing or inputs, so it must win again on new inputs.
        pool = pools.get(config.model_copy(update={"seed": derive_seed(config.seed, "again")}), gpus)
        finalists = {code: pool.submit(task, code, evaluation=True) for code in _fastest_first(kernels)[:FINALISTS]}
        again = {code: future.result() for code, future in finalists.items()}
    write_report([plan.folder], report := plan.folder / "report.html")
    monitor.say(f"Every attempt is in {plan.folder}, and {report} shows them.")
    if failed := next((verdict for verdict in again.values() if not verdict.status.scored), None):
        monitor.say(f"A finalist could not be graded again. {failed.feedback}")
    confirmed = _fastest_first({code: verdict for code, verdict in again.items() if verdict.correct})
    if not confirmed or (again[confirmed[0]].speedup or 0) <= 1:
        best = f"The best was {_describe(again[confirmed[0]])}." if confirmed else "None was correct on new inputs."
        monitor.say(f"No kernel beat the reference. {best if kernels else 'None was correct.'}")
        return False
    heading = f"# {task.solution_class}: {_describe(again[confirmed[0]])}. Written by a model, through KernelGym.\n"
    write_atomically(out, heading + read_source(task, confirmed[0]).code)
    monitor.say(f"Wrote {out}. On new inputs it is correct, and {_describe(again[confirmed[0]])}.")
    return True


async def _search(plan: EvalPlan, rounds: int, gpus: GpuPlan, pool: BasePool, monitor: Monitor) -> Kernels:
    config, (task,), kernels = plan.config, plan.tasks, Kernels()
    async with open_rollout(plan.models[0], plan, gpus, pool) as rollout:
        task_filter = TaskFilter(pool, rollout.policy, plan.prompts)
        if not await task_filter.usable([task]):
            raise UserError("The task cannot be used with this policy and grader.")
        prompts, rollout = probe_env(config, plan.prompts)[1], replace(rollout, prompts=plan.prompts.verbatim())
        for number in range(1, rounds + 1):
            opening = [(message["role"], message["content"]) for message in prompts.opening(task)]
            if start := next(iter(_fastest_first(kernels)), ""):
                opening += [("assistant", f"```python\n{start}```"), ("user", prompts.for_feedback(kernels[start]))]
            seed = derive_seed(config.seed, "optimize", number)
            episodes = await rollout.run(
                [replace(task, prompt=tuple(opening))], config.eval.samples, seed, 0, config.eval.top_p, start
            )
            save_episodes(plan.folder, f"eval-{number}", episodes)
            task_filter.drop_unusable(episodes)
            InfraErrorLimit(config.train.max_infra_share).count(episodes)
            monitor.log(number, prefixed("eval", episode_metrics(episodes, config.reward)))
            attempts = [attempt for episode in episodes for attempt in episode.attempts]
            correct = [attempt for attempt in attempts if attempt.verdict.correct]
            kernels |= {extract_code(one.turns[-1].code or one.turns[-1].reply): one.verdict for one in correct}
            best = "".join(f" The best so far is {_describe(kernels[code])}." for code in _fastest_first(kernels)[:1])
            monitor.say(f"Round {number}: {len(correct)} of {len(attempts)} attempts are correct.{best}")
    return kernels


def _fastest_first(kernels: Kernels) -> list[str]:
    return sorted(kernels, key=lambda code: -(kernels[code].speedup or 0))


def _describe(verdict: Verdict) -> str:
    baseline = "torch.compile" if verdict.baseline == "compile" else "eager PyTorch"
    scope = ", forward and backward" * verdict.backward + ", in training mode" * verdict.training_mode
    scope += f", over {len(verdict.workloads)} workloads" * (len(verdict.workloads) > 1)
    return f"{verdict.speedup:.2f}x as fast as {baseline}{scope} ({verdict.timing_source}, {verdict.gpu})"
