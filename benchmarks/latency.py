"""How much sooner does one warm worker give a whole `strict` verdict than a new process merely compiles the kernel?

    python -m benchmarks.latency [--kernels N] [--builtin N] [--kind ray|local]

The two sides take turns, and the verdict cache is off. The new process imports torch and Triton, and compiles on meta
tensors into an empty cache: it checks nothing. The worker, on `sim`, has seen the task before, but not the kernel.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import tiny
from benchmarks.common import Case, builtin_cases, positive, print_table, progress, spread
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.pool.base import BasePool
from kernelgym.pool.start import open_pool

COMPILE_ALONE = """
import types, torch, triton
from triton.backends.compiler import GPUTarget

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_benchmarker=lambda: lambda launch, quantiles: (launch(), [1, 1, 1])[1],
))
run = triton.JITFunction.run
triton.JITFunction.run = lambda *args, warmup, **kwargs: run(*args, warmup=True, **kwargs)
import solution, task
with torch.device("meta"), torch.no_grad():
    solution.ModelNew(*task.get_init_inputs()).eval()(*task.get_inputs())
"""


def new_process(case: Case) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.py").write_text(case.task.source)
        Path(folder, "solution.py").write_text(case.solution)
        started, environment = time.perf_counter(), os.environ | {"TRITON_CACHE_DIR": folder}
        subprocess.run([sys.executable, "-c", COMPILE_ALONE], cwd=folder, env=environment, check=True)
        return time.perf_counter() - started


def warm_worker(pool: BasePool, case: Case) -> float:
    started = time.perf_counter()
    if not (verdict := pool.submit(case.task, case.solution).result()).correct:
        sys.exit(f"{case.name} is {verdict.status}: {verdict.feedback}")
    return time.perf_counter() - started


def compare(pool: BasePool, name: str, cases: Sequence[Case]) -> list[str]:
    pairs = []
    for case in cases:
        pool.submit(case.task, "").result()
        pairs.append((new_process(case), warm_worker(pool, case)))
        progress(f"{case.name}: {pairs[-1][0]:.2f} s, {pairs[-1][1]:.3f} s")
    ratios = [cold / warm for cold, warm in pairs]
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    span = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
    return [f"{len(cases)} {name}", f"{cold:.2f} s", f"{warm:.3f} s", span]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", type=positive, default=15, metavar="N", help="tiny ones")
    parser.add_argument("--builtin", type=positive, metavar="N", help="only N built-in tasks, spread over the list")
    parser.add_argument("--kind", choices=("ray", "local"), default="ray")
    args = parser.parse_args()
    first, *others = (Case(f"tiny {n}", "honest", tiny.TASK, tiny.solution(n)) for n in range(args.kernels + 1))
    with open_pool(PoolConfig(kind=args.kind, workers=1), GraderConfig(device="sim", cache=False), 0) as pool:
        warm_worker(pool, first)
        rows = [
            compare(pool, "tiny kernels", others),
            compare(pool, "built-in tasks", spread(builtin_cases(), args.builtin)),
        ]
    print_table(["Medians", "New process", "Warm worker", "Ratio (range)"], rows)


if __name__ == "__main__":
    main()
