"""Does the pool keep many workers busy, and does a long queue cost more than its length?

    python -m benchmarks.pool_load [--jobs N] [--queue N]

64 stand-ins sleep for 0.2 to 2 seconds a job, in groups of 16 solutions to a task. Busy time counts from the first
submission to the last verdict. The baseline is a bare `ThreadPoolExecutor`, which has no parsing, sharing or scheduling
to do. For the queue's cost, jobs take no time, and none starts until all are queued. The two lengths take turns.
"""

import argparse
import gc
import random
import statistics
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks import tiny
from benchmarks.common import positive, print_table
from kernelgym import Task, Verdict
from kernelgym.config import PoolConfig
from kernelgym.pool.pool import Pool
from rewards.verdict import Status

WORKERS, GROUP, REPEATS = 64, 16, 3
Jobs = list[tuple[Task, str]]


class StandIn:
    def __init__(self, scale: float, gate: threading.Event) -> None:
        self._scale, self._gate = scale, gate
        self.spans: list[float] = []

    def grade(self, task: Task, solution: str) -> Verdict:
        self._gate.wait()
        if self._scale:
            self.spans.append(seconds := self._scale * random.Random(solution).uniform(0.2, 2))
            time.sleep(seconds)
        return Verdict(status=Status.CORRECT)

    def close(self) -> None:
        self._gate.set()


def make_jobs(count: int) -> Jobs:
    tasks = [Task("task", f"{tiny.TASK.source}number = {n}") for n in range(count // GROUP + 1)]
    return [(tasks[n // GROUP], tiny.solution(n)) for n in range(count)]


def busy_share(jobs: Jobs, bare: bool) -> float:
    (gate := threading.Event()).set()
    worker = StandIn(1, gate)
    with ThreadPoolExecutor(WORKERS) as threads, Pool([] if bare else [worker] * WORKERS) as pool:
        started = time.perf_counter()
        wait([threads.submit(worker.grade, *job) if bare else pool.submit(*job) for job in jobs])
        return sum(worker.spans) / WORKERS / (time.perf_counter() - started)


def queue_seconds(jobs: Jobs) -> float:
    """Of CPU time, which other programs on the machine do not add to."""
    gc.collect()
    started, gate = time.process_time(), threading.Event()
    with Pool([StandIn(0, gate)] * WORKERS, config=PoolConfig(max_queue=len(jobs))) as pool:
        futures = [pool.submit(*job) for job in jobs]
        gate.set()
        wait(futures)
    return time.process_time() - started


def queue_megabytes(jobs: Jobs) -> float:
    tracemalloc.start()
    queue_seconds(jobs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=positive, default=1536, metavar="N", help="for the busy share")
    parser.add_argument("--queue", type=positive, default=768, metavar="N", help="the shorter queue")
    args = parser.parse_args()
    shares = [f"{busy_share(make_jobs(args.jobs), bare):.1%}" for bare in (False, True)]
    print_table([f"{args.jobs} jobs", "The pool", "Bare threads"], [["Busy", *shares]])
    queues = make_jobs(args.queue), make_jobs(10 * args.queue)
    seconds = map(
        statistics.median, zip(*([queue_seconds(jobs) for jobs in queues] for _ in range(REPEATS)), strict=True)
    )
    costs = {"CPU seconds": tuple(seconds), "Peak MB": tuple(map(queue_megabytes, queues))}
    rows = ([name, f"{short:.2f}", f"{long:.2f}", f"{long / short:.1f}"] for name, (short, long) in costs.items())
    print_table(["Queue", *(str(len(jobs)) for jobs in queues), "Ratio"], rows)


if __name__ == "__main__":
    main()
