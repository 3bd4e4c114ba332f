"""Does the pool keep many workers busy, and does a long queue cost more than its length?

    python -m benchmarks.pool_load [--jobs N] [--queue N]

64 stand-ins sleep for 0.2 to 2 seconds a job, in groups of 16 solutions to a task. Busy time counts from the first
submission to the last verdict. The baseline is a bare `ThreadPoolExecutor`, which has no parsing, sharing or scheduling
to do. In two tiers, each job first spends as long on one of 256 compilers, the number that 64 GPUs would get.

For the queue's cost, jobs take no time, and none starts until all are queued. The same jobs go through one long queue
and through ten short ones, in turns, so that both lengths pay their share of Python's rare full collections.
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
from benchmarks.stand_in import StandInWorker
from kernelgym import Task, Verdict
from kernelgym.config import PoolConfig
from kernelgym.grader.messages import BuildArtefacts, CompileSpec, GradeRequest, WorkerResult
from kernelgym.pool.local_workers import COMPILERS_PER_GPU
from kernelgym.pool.pool import Pool
from kernelgym.runner.client import Budget
from rewards.verdict import Status

WORKERS, GROUP, REPEATS = 64, 16, 5
Jobs = list[tuple[Task, str]]


class SleepingWorker(StandInWorker):
    """A worker that waits for `go`, and then sleeps for a time that the solution decides."""

    def __init__(self, scale: float, go: threading.Event) -> None:
        self._scale, self._go = scale, go
        self.spans: list[float] = []

    def grade(self, task: Task, solution: str) -> Verdict:
        self._go.wait()
        if self._scale:
            self.spans.append(seconds := self._scale * random.Random(solution).uniform(0.2, 2))
            time.sleep(seconds)
        return Verdict(status=Status.CORRECT)

    def close(self) -> None:
        self._go.set()


class SleepingCompiler:
    """A compiler that sleeps for a time that the solution decides."""

    def ping(self) -> None:
        pass

    def probe(self) -> None:
        pass

    def build(self, spec: CompileSpec, request: GradeRequest) -> WorkerResult:
        time.sleep(random.Random(f"build {request.code}").uniform(0.2, 2))
        return WorkerResult(BuildArtefacts(b"", Budget(0, 0), ()))

    def close(self) -> None:
        pass


def make_jobs(count: int) -> Jobs:
    tasks = [Task("task", f"{tiny.TASK.source}number = {n}") for n in range(count // GROUP + 1)]
    return [(tasks[n // GROUP], tiny.solution(n)) for n in range(count)]


def busy_share(jobs: Jobs, bare: bool = False, compilers: int = 0) -> float:
    (go := threading.Event()).set()
    worker = SleepingWorker(1, go)
    workers, builders = [] if bare else [worker] * WORKERS, [SleepingCompiler()] * compilers
    with ThreadPoolExecutor(WORKERS) as threads, Pool(workers, compilers=builders) as pool:
        started = time.perf_counter()
        wait([threads.submit(worker.grade, *job) if bare else pool.submit(*job) for job in jobs])
        return sum(worker.spans) / WORKERS / (time.perf_counter() - started)


def queue(jobs: Jobs) -> None:
    go = threading.Event()
    with Pool([SleepingWorker(0, go)] * WORKERS, config=PoolConfig(max_queue=len(jobs))) as pool:
        futures = [pool.submit(*job) for job in jobs]
        go.set()
        wait(futures)


def queue_seconds(jobs: Jobs, length: int) -> float:
    """Of CPU time, which other programs on the machine do not add to, for each queue of this length."""
    gc.collect()
    started = time.process_time()
    for start in range(0, len(jobs), length):
        queue(jobs[start : start + length])
    return (time.process_time() - started) * length / len(jobs)


def queue_megabytes(jobs: Jobs) -> float:
    gc.collect()
    tracemalloc.start()
    queue(jobs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def summary(pairs: list[list[float]]) -> list[str]:
    short, long = map(statistics.median, zip(*pairs, strict=True))
    ratios = [second / first for first, second in pairs]
    return [f"{short:.2f}", f"{long:.2f}", f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=positive, default=1536, metavar="N", help="for the busy share")
    parser.add_argument("--queue", type=positive, default=768, metavar="N", help="the shorter queue")
    args = parser.parse_args()
    jobs = make_jobs(args.jobs)
    shares = busy_share(jobs), busy_share(jobs, compilers=COMPILERS_PER_GPU * WORKERS), busy_share(jobs, bare=True)
    print_table(
        [f"{args.jobs} jobs", "One tier", "Two tiers", "Bare threads"], [["Busy", *map("{:.1%}".format, shares)]]
    )
    lengths, jobs = (args.queue, 10 * args.queue), make_jobs(10 * args.queue)
    seconds = [[queue_seconds(jobs, length) for length in lengths] for _ in range(REPEATS)]
    costs = {"CPU seconds": seconds, "Peak MB": [[queue_megabytes(jobs[:length]) for length in lengths]]}
    print_table(["Queue", *map(str, lengths), "Ratio (range)"], ([name, *summary(costs[name])] for name in costs))


if __name__ == "__main__":
    main()
