"""Grade model-written TileLang and CuTe DSL solutions on `sim`, and count the verdicts. Exit 1 on an `infra_error`.

    python -m benchmarks.languages CHECKOUT --sample 100 --out verdicts.jsonl

CHECKOUT is a checkout of github.com/hzeng2000/KernelBench, whose `runs/` has 200 solutions in each language. They were
written for float16 and have no verdicts, so this shows only that each gets one, and what it says.
"""

import argparse
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.common import positive, print_table, progress
from kernelgym import Grader, Task, UserError
from kernelgym.backends.registry import BACKENDS
from rewards.verdict import Status

LANGUAGES = ("tilelang", "cute")
_NAME = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+_kernel\.py")


@dataclass(frozen=True, order=True)
class Solution:
    """A file in `runs/`, with its language and its task's file."""

    backend: str
    task: Path
    file: Path


@dataclass(frozen=True)
class Graded:
    """One line of the output."""

    backend: str
    file: str
    status: str
    seconds: float
    feedback: str


def solutions_in(checkout: Path, languages: list[str]) -> list[Solution]:
    return sorted(
        Solution(backend, task, file)
        for backend in languages
        for file in checkout.glob(f"runs/*_backend_{backend}_*/*.py")
        if (name := _NAME.fullmatch(file.name))
        for task in checkout.glob(f"KernelBench/level{name[1]}/{name[2]}_*.py")
    )


def grade(solutions: list[Solution], checkout: Path) -> Iterator[Graded]:
    for backend in sorted({solution.backend for solution in solutions}):
        with Grader(device="sim", backend=backend, dtype="fp16") as grader:
            for solution in (solution for solution in solutions if solution.backend == backend):
                started = time.monotonic()
                verdict = grader.grade(Task.from_file(solution.task), solution.file.read_text())
                name, seconds = str(solution.file.relative_to(checkout)), round(time.monotonic() - started, 2)
                yield Graded(backend, name, verdict.status, seconds, verdict.feedback)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, metavar="CHECKOUT")
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=list(LANGUAGES))
    parser.add_argument("--sample", type=positive, metavar="N", help="grade only N, drawn with --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, metavar="FILE", help="add each verdict to this JSON Lines file")
    args = parser.parse_args()
    if not (solutions := solutions_in(args.checkout, args.languages)):
        parser.error(f"{args.checkout} has no such solutions in runs/, with their tasks in KernelBench/")
    try:
        for backend in args.languages:
            BACKENDS[backend].check_installed()
    except UserError as error:
        parser.error(str(error))
    solutions = sorted(random.Random(args.seed).sample(solutions, min(args.sample or len(solutions), len(solutions))))

    results = []
    for result in grade(solutions, args.checkout):
        results.append(result)
        progress(f"{len(results)}/{len(solutions)} {result.file}: {result.status}")
        if args.out:
            with args.out.open("a", encoding="utf-8") as file:
                print(json.dumps(asdict(result)), file=file)
    statuses, rows = sorted({result.status for result in results}), []
    for backend in sorted({result.backend for result in results}):
        own = [result for result in results if result.backend == backend]
        counts, median = Counter(result.status for result in own), statistics.median(result.seconds for result in own)
        rows.append([backend, str(len(own)), *(str(counts[status]) for status in statuses), f"{median:.1f}"])
    print_table(["Backend", "Solutions", *statuses, "Median seconds"], rows)
    return int(Status.INFRA_ERROR in statuses)


if __name__ == "__main__":
    sys.exit(main())
