"""How long does a verdict on `sim` take, beside another checkout of this project?

    python -m benchmarks.verdict_time OTHER COLLECTION VERDICTS KERNELBENCH [--sample N] [--store FILE]
        [--build-timeout SECONDS]

OTHER is that checkout, which runs under this Python. The rest are as in `benchmarks.gpu_verdicts` for DLBlas, and so
are the sample and the settings. Each checkout has one grader. They take each kernel in turn, and take turns to go
first, so that a busy machine slows both alike. Starting a grader is not timed, and preparing a task is.

CPU time is that of the grader and all its processes, compilers included. `--store` keeps each kernel's figures
as they come, one a line, and a second call grades only the kernels that the file lacks.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.common import positive, print_table, progress, share
from benchmarks.cpu_clock import CpuClock
from benchmarks.gpu_verdicts import DLBLAS
from benchmarks.recorded import Row, balanced_sample, read_rows
from kernelgym import UserError
from kernelgym.config import GraderConfig

HERE = Path(__file__).resolve().parent.parent
# It waits for its first line, so that the clock is attached before any process is started.
SERVE = """
import json, sys
settings = json.loads(input())
from kernelgym import Grader, Task
with Grader(**settings) as grader:
    grader.worker.fork_server.containment_gaps()
    print("ready", flush=True)
    for line in sys.stdin:
        name, source, solution = json.loads(line)
        print(grader.grade(Task(name, source), solution).status, flush=True)
"""


@dataclass(frozen=True)
class Cost:
    status: str
    wall: float
    cpu: float


class Checkout:
    """A grader that runs one checkout's code."""

    def __init__(self, folder: Path, config: GraderConfig, stack: ExitStack) -> None:
        environment = os.environ | {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"}
        command, pipe = [sys.executable, "-c", SERVE], subprocess.PIPE
        process = subprocess.Popen(command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, text=True)
        self._folder, self._process = folder, stack.enter_context(process)
        self._clock = stack.enter_context(closing(CpuClock(process.pid)))
        self._ask(config.model_dump(mode="json", exclude_defaults=True))

    def grade(self, row: Row) -> Cost:
        wall, cpu = time.monotonic(), self._clock.seconds()
        status = self._ask([row.task.name, row.task.source, row.solution])
        return Cost(status, time.monotonic() - wall, self._clock.seconds() - cpu)

    def _ask(self, request: object) -> str:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline().strip()):
            raise UserError(f"The grader in {self._folder} has ended.")
        return answer


def measure(rows: Sequence[Row], other: Path, config: GraderConfig, store: Path | None) -> list[tuple[Cost, Cost]]:
    """Each kernel's cost in the other checkout, and in this one."""
    if not (other / "kernelgym").is_dir():
        raise UserError(f"{other} is not a checkout of this project.")
    entries = map(json.loads, store.read_text().splitlines() if store and store.exists() else ())
    costs = {entry["name"]: (Cost(**entry["other"]), Cost(**entry["this"])) for entry in entries}
    with ExitStack() as stack:
        checkouts = Checkout(other.resolve(), config, stack), Checkout(HERE, config, stack)
        for number, row in enumerate(rows):
            if row.name in costs:
                continue
            step = -1 if number % 2 else 1
            before, after = [checkout.grade(row) for checkout in checkouts[::step]][::step]
            costs[row.name] = before, after
            progress(f"{number + 1}/{len(rows)} {row.task.name}: {before.cpu:.1f} s and {after.cpu:.1f} s")
            if store:
                with store.open("a") as stream:
                    print(json.dumps({"name": row.name, "other": asdict(before), "this": asdict(after)}), file=stream)
    return [costs[row.name] for row in rows]


def report(rows: Sequence[Row], costs: Sequence[tuple[Cost, Cost]]) -> None:
    sides, table = list(zip(*costs, strict=True)), []
    for name, average in ("Mean", statistics.fmean), ("Median", statistics.median):
        for clock, label in ("cpu", "CPU"), ("wall", "wall"):
            before, after = (average([getattr(cost, clock) for cost in side]) for side in sides)
            table.append([f"{name} {label} seconds", f"{before:.2f}", f"{after:.2f}", f"{after / before:.2f}"])
    agreement = (
        share((cost.status == "correct") == row.passed for row, cost in zip(rows, side, strict=True)) for side in sides
    )
    print_table(["A verdict", "Other", "This", "Ratio"], [*table, ["Agrees with the GPU", *agreement, ""]])
    for row, (before, after) in zip(rows, costs, strict=True):
        if before.status != after.status:
            print(f"{row.name} ({row.label}): {before.status} there, and {after.status} here")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "other", "collection", "verdicts", "kernelbench":
        parser.add_argument(name, type=Path)
    parser.add_argument("--sample", type=positive, default=100, metavar="N", help="half are passes (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="of the sample (default: 0)")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the figures here, and resume from them")
    parser.add_argument("--build-timeout", type=positive, metavar="SECONDS", help="in place of the grader's default")
    args = parser.parse_args()
    config = DLBLAS.model_copy(update={"build_timeout": float(args.build_timeout or DLBLAS.build_timeout)})
    try:
        rows = balanced_sample(read_rows(args.collection, args.verdicts, args.kernelbench), args.sample, args.seed)
        report(rows, measure(rows, args.other, config, args.store))
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
