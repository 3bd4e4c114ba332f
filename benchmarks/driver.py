"""The CPU time of the driver, the process that runs the RL loop, in a Dr. Kernel step and in one ten times as large.

Every row has the longest prompt and the longest reply. The loop, the environments, the pool's parsing and queues, the
stored episodes and the calls through Ray are real. The 64 ranks, the 64 servers and the graders are stand-ins. To fit
on a small machine, each Ray actor answers for several ranks or servers.
"""

import argparse
import sys
import tempfile
import time
import zlib
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.common import positive, print_table
from benchmarks.stand_in import StandInWorker
from benchmarks.stand_in_actors import REPLY_TOKENS, StandInChat, StandInRank, StandInReplica
from kernelgym import Task, Verdict
from kernelgym.config import load_config
from kernelgym.pool.pool import Pool
from kernelgym.pool.ray_start import start_local_ray
from rewards.verdict import Status
from trainers.cluster.machines import Machines
from trainers.cluster.site import Site
from trainers.config import Config
from trainers.launch.placement import GpuPlan
from trainers.launch.plan import Plan, prompts_for, split_tasks
from trainers.learner.learner import Learner
from trainers.learner.ray_ranks import RayRanks
from trainers.rl.envs import Envs
from trainers.rl.loop import RlLoop
from trainers.rl.rollout import Rollout
from trainers.rl.weight_sync import VllmSync
from trainers.run.checkpoints import Checkpoints, Progress
from trainers.run.folder import RunFolder
from trainers.run.monitor import Monitor

MEMBERS, ACTORS = 64, 4  # ranks, and as many servers; and the actors of each kind that answer for them


@dataclass(frozen=True)
class CrowdedSite(Site):
    """Starts only `ACTORS` actors of a kind, and hands those out in turn."""

    actors: dict[tuple[type, int], Any] = field(default_factory=dict)
    turns: "count[int]" = field(default_factory=count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, ()

    def spawn(self, kind: type, *arguments: Any, **options: Any) -> Any:
        if (key := (kind, next(self.turns) % ACTORS)) not in self.actors:
            self.actors[key] = super().spawn(kind, *arguments, **options)
        return self.actors[key]


class CrowdedMachines(Machines):
    def __init__(self) -> None:
        super().__init__(GpuPlan(MEMBERS, cpu_servers=MEMBERS))
        self.site = CrowdedSite(strategy="DEFAULT")

    async def server_site(self, number: int, run: Path) -> Site:
        return self.site


class HashingWorker(StandInWorker):
    def grade(self, task: Task, solution: str) -> Verdict:
        speedup = 1 + zlib.crc32(solution.encode()) / 2**32
        return Verdict(status=Status.CORRECT, speedup=speedup, coverage=1.0, time_share=1.0, checked_size="full")


class TimedMonitor(Monitor):
    """Notes this process's CPU time, on all its threads, as each step is logged."""

    def log(self, step: int, metrics: dict[str, float]) -> None:
        super().log(step, metrics | {"cpu": time.process_time()})


def step_seconds(tasks: int, steps: int, folder: Path) -> tuple[int, float]:
    """Return a step's rows, and the median of its CPU seconds."""
    settings = ["tasks.source=builtin", "tasks.eval_source=null", "sft.data=null", "train.save_every=1000"]
    settings += [f"train.tasks_per_step={tasks}", f"train.steps={steps}", f"run.dir={folder}"]
    config, machines = load_config(Config, "drkernel-8b", settings), CrowdedMachines()
    plan, chat = Plan(config, prompts_for(config), False, False, split_tasks(config)[0]), StandInChat()
    with ExitStack() as stack:
        stack.enter_context(patch("trainers.learner.learner.RlRank", StandInRank))
        stack.enter_context(patch("trainers.inference.vllm_fleet.Replica", StandInReplica))
        monitor = TimedMonitor(config, stack.enter_context(closing(RunFolder(config))), [])
        pool = stack.enter_context(Pool([HashingWorker() for _ in range(MEMBERS)]))
        ranks = stack.enter_context(closing(RayRanks([machines.site], MEMBERS, folder, config.train.hang_seconds)))
        learner = Learner(ranks, config, "", "", pads=True)
        sync = stack.enter_context(closing(VllmSync(learner, chat, config, machines)))  # type: ignore[arg-type]
        rollout = Rollout(sync.policy, pool, plan.prompts, config.env.max_turns, envs=Envs(config))
        RlLoop(plan, machines, learner, sync, chat, rollout, Checkpoints(folder), monitor, Progress()).run()  # type: ignore[arg-type]
    (rows,) = {round(line["train/tokens"] / REPLY_TOKENS) for line in monitor.history[1:]}
    return rows, median(after["cpu"] - before["cpu"] for before, after in pairwise(monitor.history))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=positive, default=16, help="in the smaller step, each with 48 rows")
    parser.add_argument("--steps", type=positive, default=3, help="of each size")
    args, results = parser.parse_args(), []
    start_local_ray([], trains=True)
    for tasks in args.tasks, 10 * args.tasks:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            results.append(step_seconds(tasks, args.steps, Path(folder)))
    lines = ([str(rows), f"{seconds:.2f} s", f"{seconds / results[0][1]:.1f}"] for rows, seconds in results)
    print_table(["Rows trained on", "The driver's CPU time", "Of the first"], lines)


if __name__ == "__main__":
    main()
