"""A step's rollouts with each episode at its own pace, beside the same with a barrier at each turn.

The rollout code and the pool's queue are real. Generation and grading are log-normal delays, the same on both sides.
"""

import argparse
import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.common import positive, print_table
from benchmarks.stand_in import StandInWorker
from kernelgym import Task, Verdict
from kernelgym.envs.prompts import Prompts
from kernelgym.pool.pool import Pool
from rewards.verdict import Status
from trainers.inference.base import ChatCompletion, ChatRequest
from trainers.rl.rollout import Rollout
from trainers.types import Chat, StopReason, Tools

TASKS = SAMPLES = 16
TURNS = 3


@dataclass(frozen=True)
class Delay:
    median: float
    sigma: float

    def seconds(self, seed: object) -> float:
        return self.median * random.Random(f"{self} {seed}").lognormvariate(0, self.sigma)


GENERATING, GRADING = Delay(0.1, 1.0), Delay(0.01, 1.5)


class SlowPolicy:
    """Like vLLM, it works on all requests at once."""

    def fits(self, messages: Chat, whole_reply: bool = False, tools: Tools = ()) -> bool:
        return True

    async def complete(self, requests: Sequence[ChatRequest], top_p: float) -> list[ChatCompletion | None]:
        await asyncio.sleep(max(GENERATING.seconds(request.seed) for request in requests))
        return [ChatCompletion(f"```python\nModelNew = {request.seed}\n```", StopReason.END) for request in requests]

    async def offload(self) -> None:
        pass


class SlowWorker(StandInWorker):
    def grade(self, task: Task, solution: str) -> Verdict:
        time.sleep(GRADING.seconds(solution))
        return Verdict(status=Status.INCORRECT)


def seconds(workers: int, cohort: int | None, seed: int) -> float:
    tasks = [Task(str(number), str(number)) for number in range(TASKS)]
    with Pool([SlowWorker() for _ in range(workers)]) as pool:
        rollout, started = Rollout(SlowPolicy(), pool, Prompts("short"), TURNS, cohort), time.monotonic()
        episodes = asyncio.run(rollout.run(tasks, SAMPLES, seed, version=0))
        assert all(len(episode.turns) == TURNS for episode in episodes)
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=positive, nargs="+", default=[32, 8, 2], help="graders, a row for each")
    parser.add_argument("--seeds", type=positive, default=5)
    args = parser.parse_args()
    rows = []
    for workers in args.workers:
        pairs = [(seconds(workers, None, seed), seconds(workers, 1, seed)) for seed in range(args.seeds)]
        ratios = [barrier / free for barrier, free in pairs]
        times = (f"{median(side):.1f} s" for side in zip(*pairs, strict=True))
        rows.append([str(workers), *times, f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"])
    print_table(["Graders", "Barrier", "Own pace", "Sooner by"], rows)


if __name__ == "__main__":
    main()
