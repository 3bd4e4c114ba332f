"""Checks that run before a cold start of many hours, to show in the first minutes that RL will be able to run."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice

from kernelgym.config import GraderConfig
from kernelgym.envs.prompts import backward_example, example_solution
from kernelgym.errors import InfraError, UserError
from kernelgym.files import EXAMPLE_TASK
from kernelgym.pool.base import BasePool
from kernelgym.tasks import Task
from kernelgym.text import printable
from rewards.verdict import Status, Verdict
from trainers.chat import ChatFormat
from trainers.cluster.machines import Machines
from trainers.launch.plan import Plan
from trainers.learner.learner import Learner
from trainers.learner.ranks import open_ranks
from trainers.rl.task_filter import unusable_because
from trainers.rl.task_sampler import NONE_USABLE, task_order
from trainers.rl.weight_sync import VllmSync
from trainers.run.signals import run_interruptibly
from trainers.types import Row

MAX_LOST_TASKS = 3  # a task that is too large for the device can fail alone


def check_graders(plan: Plan, pool: BasePool, chat: ChatFormat) -> Task:
    """Grade the prompt's example solution, and return the first of the run's own tasks that is usable."""
    _check_example(plan.config.grader, pool)
    lost, problem = list[Verdict](), ""
    for task in islice(task_order(plan.train_tasks, plan.config.seed, 0), len(plan.train_tasks)):
        if len(chat.prompt_ids(plan.prompts.opening(task))) >= chat.context:
            continue
        if (verdict := pool.submit(task, "", screen=True).result()).status is Status.INFRA_ERROR:
            lost.append(verdict)
        elif reason := unusable_because(verdict):
            problem = problem or f" '{printable(task.name)}': {reason}"
        else:
            return task
        if len(lost) == MAX_LOST_TASKS:
            break
    if lost:
        raise InfraError(f"The graders could not prepare {len(lost)} of the training tasks. {lost[0].feedback}")
    raise UserError(NONE_USABLE + problem)


def _check_example(grader: GraderConfig, pool: BasePool) -> None:
    backend, with_backward = grader.backend_spec, backward_example(grader.backend) if grader.backward else None
    axes = "".join(f"{name} = 1\n" for name in grader.shapes)  # a task must have each, and this one uses none
    task = Task("example", axes + EXAMPLE_TASK.read_text())
    verdict = pool.submit(task, with_backward or backend.example).result()
    compiled_only = not backend.interpretable and verdict.status is Status.UNVERIFIED  # all that `sim` can do
    lacks_gradients = grader.backward and not with_backward and verdict.status is Status.INCORRECT
    if not (verdict.correct or compiled_only or lacks_gradients):
        raise InfraError(
            f"The graders call a known good kernel {verdict.status}, so RL could learn nothing. "
            f"`kernelgym doctor` may say why. {verdict.feedback}"
        )


def check_vllm(plan: Plan, machines: Machines, model: str, chat: ChatFormat) -> None:
    """Take one step on a throwaway copy of the model, with the ranks, servers and flags that RL will have."""
    with closing(open_ranks(plan.config, machines)) as ranks:
        learner = Learner(ranks, plan.config, model, model, pads=bool(machines.gpus.train))
        with closing(VllmSync(learner, chat, plan.config, machines)) as weight_sync:
            run_interruptibly(_trial_step(learner, weight_sync, chat, ranks.count))


async def _trial_step(learner: Learner, weight_sync: VllmSync, chat: ChatFormat, ranks: int) -> None:
    await weight_sync.push()  # starts the servers, and compares their log-probabilities with the trainer's
    await weight_sync.engine.sleep()
    learner.update([_longest_row(learner, chat)] * ranks)
    await weight_sync.push()  # the servers must wake beside the optimiser's state, and take the changed weights


def _longest_row(learner: Learner, chat: ChatFormat) -> Row:
    """Return a row that fills the context, so that its update needs as much memory as any real one."""
    ids = list(islice(cycle(chat.encode(example_solution())), chat.context))
    row = Row(ids[: len(ids) // 2], ids[len(ids) // 2 :], advantage=1.0)
    logprobs = learner.score([row])[0].logprobs
    return replace(row, old_logprobs=logprobs, reference_logprobs=logprobs)
