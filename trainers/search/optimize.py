"""The stages of `kernelgym optimize`: open the trees, search, prove the best kernels, and deliver them."""

import shutil
from contextlib import closing
from pathlib import Path

from kernelgym.errors import InfraError, UserError
from kernelgym.grader.extract import code_in
from kernelgym.pool.base import BasePool
from kernelgym.seeds import derive_seed
from kernelgym.tasks.paths import MANIFEST
from kernelgym.text import printable
from rewards.verdict import Status
from trainers.cluster.machines import Machines
from trainers.evaluation.sampler import open_rollout, sampling_gpus
from trainers.launch.pools import Pools
from trainers.run.folder import METRICS, RunFolder
from trainers.run.monitor import Monitor
from trainers.run.signals import run_interruptibly
from trainers.search.delivery import deliver, withdraw, without_heading
from trainers.search.engine import Search
from trainers.search.memory import Memory
from trainers.search.objections import objection
from trainers.search.plan import SearchPlan, Target
from trainers.search.proof import FINALISTS, Regraded, describe, prove
from trainers.search.tree import Node, Tree
from trainers.search.tree_file import TREE, add_node, add_tree, drop_torn_line, read_trees

MEMORY = "memory.jsonl"


def run_search(plan: SearchPlan, pools: Pools) -> dict[str, Regraded | None]:
    """Search, and deliver each proved kernel. Returns each usable task's best finalist, by the task's hash."""
    config, gpus = plan.config, sampling_gpus(plan.config)
    shared = Memory(Path(config.search.memory).expanduser(), config.grader.backend) if config.search.memory else None
    pool = pools.get(config, gpus)
    targets = _usable(plan, pool)
    with closing(RunFolder(config, plan.resumed)) as folder, Monitor(config, folder, []) as monitor:
        trees = _open_trees(plan, targets, pool, monitor)
        if plan.models:
            memory = shared or Memory(plan.folder / MEMORY, config.grader.backend)
            run_interruptibly(_search(plan, trees, pools.machines(config, gpus), pool, memory, monitor))

        def pool_for(number: int) -> BasePool:
            return pools.get(config.model_copy(update={"seed": derive_seed(config.seed, "again", number)}), gpus)

        pairs = list(zip(targets, trees, strict=True))
        results = prove({target.task: tree.correct[:FINALISTS] for target, tree in pairs}, pool_for, config.grader)
        if plan.captured and (out := targets[0].out.parent.parent) and not (out / MANIFEST).exists():
            shutil.copytree(plan.captured, out, dirs_exist_ok=True, ignore=_all_but_the_tasks)
        for target, tree in pairs:
            name = f"{printable(target.task.name)}: " * (len(plan.targets) > 1)
            monitor.say(name + _conclude(target, tree, results[target.task], plan))
    return {task.hash: next(iter(found), None) for task, found in results.items()}


def _usable(plan: SearchPlan, pool: BasePool) -> list[Target]:
    verdicts = [future.result() for future in [pool.submit(task, "") for task in plan.tasks]]
    broken = {
        task: one.feedback for task, one in zip(plan.tasks, verdicts, strict=True) if one.status is Status.TASK_ERROR
    }
    if len(broken) == len(plan.tasks):
        raise UserError(next(iter(broken.values())))
    for task, feedback in broken.items():
        print(f"{printable(task.name)} is left out. {feedback}")
    return [target for target in plan.targets if target.task not in broken]


def _open_trees(plan: SearchPlan, targets: list[Target], pool: BasePool, monitor: Monitor) -> list[Tree]:
    """Read the stored trees, add those that are missing, and grade the kernels to start from."""
    for file in (plan.folder / TREE, plan.folder / METRICS, *plan.folder.glob("episodes/*.jsonl")):
        drop_torn_line(file)
    trees = {tree.task_hash: tree for tree in read_trees(plan.folder)}
    starts = []
    for target in targets:
        if (task := target.task).hash not in trees:
            trees[task.hash] = Tree(task.name, task.hash, target.share, plan.prompts.opening(task))
            add_tree(plan.folder, trees[task.hash])
        for code in dict.fromkeys(code_in(without_heading(text)) or text for text in target.starts):
            if all(node.code != code for node in trees[task.hash].nodes.values()):
                starts.append((task, code, pool.submit(task, code, evaluation=True)))
    for task, code, future in starts:
        verdict, number = future.result(), max((at for tree in trees.values() for at in tree.nodes), default=0) + 1
        reason, feedback = objection(task, code, verdict, plan.config.grader), plan.prompts.for_feedback(verdict)
        if not verdict.status.scored:  # to go on could replace a good kernel with a worse one
            raise InfraError(f"The kernel to start from could not be graded. {verdict.feedback}")
        add_node(plan.folder, trees[task.hash], Node(number, None, number, code, verdict, reason, feedback=feedback))
        found = reason or (f"It is {describe(verdict)}." if verdict.correct else verdict.feedback)
        monitor.say(f"The search on {printable(task.name)} starts from an existing kernel. {found}")
    return [trees[target.task.hash] for target in targets]


async def _search(
    plan: SearchPlan, trees: list[Tree], machines: Machines, pool: BasePool, memory: Memory, monitor: Monitor
) -> None:
    async with open_rollout(plan.models[0], plan, machines, pool) as rollout:
        fitting = [t for t in trees if rollout.policy.fits(t.opening)]
        if not fitting:
            raise UserError("No task's prompt leaves room for a reply. Raise policy.max_context_tokens.")
        for tree in (tree for tree in trees if tree not in fitting):
            monitor.say(f"{printable(tree.name)} is left out, since its prompt leaves no room for a reply.")
        await Search(plan, fitting, rollout, memory, monitor).run()


def _conclude(target: Target, tree: Tree, results: list[Regraded], plan: SearchPlan) -> str:
    """Deliver a task's winner if it has one, and say what happened."""
    if not tree.nodes:
        return "No kernel was tried."
    ungraded = next((one.verdict for one in results if not one.verdict.status.scored), None)
    note = f" A finalist could not be graded again. {ungraded.feedback}" if ungraded else ""
    if results and results[0].wins:
        deliver(target, results[0], plan.config)
        return f"Wrote {target.out}. On new inputs it is correct, and {describe(results[0].verdict)}.{note}"
    if results and results[0].correct:
        noise = ", which may be noise" * ((results[0].verdict.speedup or 0) > 1)
        why = f"The best was {describe(results[0].verdict)}{noise}."
    elif results:
        why = f"None was correct on new inputs. {results[0].objection or results[0].verdict.feedback}"
    else:
        reason = next((node.objection for node in tree.nodes.values() if node.objection), None)
        why = f"One passed the task, but cannot be used. {reason}" if reason else "None was correct."
    unverified = any(node.verdict.status is Status.UNVERIFIED for node in tree.nodes.values() if not node.episode)
    if not (ungraded or unverified) and withdraw(target):
        note += f" {target.out} is withdrawn, so apply leaves it out."
    return f"No kernel beat the reference. {why}{note}"


def _all_but_the_tasks(_: str, names: list[str]) -> list[str]:
    return [name for name in names if name != MANIFEST and not name.endswith(".py")]
