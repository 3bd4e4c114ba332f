"""The four search strategies beside best-of-N, at equal budgets of attempts, against the real grader on `sim`.

The proposer is the scripted stand-in of `scripted_editor.py`. Four episodes are sampled at a time, so a seed always
gives the same result. Each figure is the best estimated speedup so far, as a mean over seeds with its 95% t interval.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.scripted_editor import TASK, ScriptedEditor
from kernelgym.config import GraderConfig, PoolConfig, load_config
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool
from trainers.config import Config, SearchConfig
from trainers.evaluation.statistics import t_interval
from trainers.launch.plan import prompts_for
from trainers.rl.envs import Envs
from trainers.rl.rollout import Rollout
from trainers.run.folder import RunFolder
from trainers.run.monitor import Monitor
from trainers.search import Tree
from trainers.search.engine import Search
from trainers.search.memory import Memory
from trainers.search.plan import SearchPlan

AT_ONCE = 4
VARIANTS = {
    "best-of-N": ["search.strategy=benchmarks.search:from_scratch", "search.repairs=0"],
    **{name: [f"search.strategy={name}"] for name in ("beam", "mcts", "evolve", "bandit")},
}


def from_scratch(tree: Tree, config: SearchConfig, rng: Random) -> None:
    """Best-of-N as a strategy: every attempt starts from the task alone."""


def speedups(overrides: Sequence[str], pool: BasePool) -> list[float]:
    """Run one search, and return the speedup of each attempt."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = "policy.model=scripted", "grader.device=sim", f"eval.samples={AT_ONCE}", f"run.dir={folder}"
        config = load_config(Config, None, [*fixed, *overrides])
        plan, tree = SearchPlan(config, prompts_for(config), False, [TASK], {}), Tree(TASK.name, TASK.hash, 1.0, [])
        with closing(RunFolder(config)) as run, closing(Envs(config)) as envs, Monitor(config, run, []) as monitor:
            monitor.console.quiet = True
            rollout = Rollout(ScriptedEditor(), pool, plan.prompts, 1, AT_ONCE, envs, evaluation=True)
            asyncio.run(Search(plan, [tree], rollout, Memory(Path(folder, "memory.jsonl"), "triton"), monitor).run())
    return [node.speedup for node in tree.nodes.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attempts", type=int, default=48)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    budgets = [max(arguments.attempts // part, 1) for part in (4, 2, 1)]
    print("| Strategy |", " | ".join(f"{budget} attempts" for budget in budgets), "|")
    with open_pool(PoolConfig(kind="local", workers=arguments.workers), GraderConfig(device="sim"), 0) as pool:
        for name, own in VARIANTS.items():
            settings = [*own, f"search.attempts={arguments.attempts}"]
            runs = [speedups([*settings, f"seed={seed}"], pool) for seed in range(arguments.seeds)]
            cells = (t_interval([max(run[:budget]) for run in runs]) for budget in budgets)
            print(
                f"| {name} |",
                " | ".join(f"{fmean(best):.2f} ± {reach or 0:.2f}" for best, reach in cells),
                "|",
                flush=True,
            )


if __name__ == "__main__":
    main()
