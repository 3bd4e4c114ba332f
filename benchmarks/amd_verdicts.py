"""How far does `sim` agree with an MI350X on agents' Triton attempts at SOL-ExecBench's problems?

    python -m benchmarks.amd_verdicts ATTEMPTS PROBLEMS [--passes N] [--half odd|even] [--store FILE]

ATTEMPTS is a checkout of williamqwu/sol-execbench-rocm at 0f2d867c, and PROBLEMS the folder `problems` of
bras6379/sol-execbench-solver. The first gives the attempts, their results, and the workloads with the tolerances that
its harness used. The second gives the definitions.

An attempt is a distinct source with a Triton kernel. It passed if it passed every workload. A record in which the
harness itself crashed is left out. The sample is every failure, and one pass from each of N problems drawn at random.

Each is graded for `mi350x` under `sol` with no hacking checks, on its problem's smallest and largest workloads by
the elements of their inputs and outputs. All but `correct` is a reject. `--store` keeps each verdict as it comes, one a
line, and a second call grades only the attempts that the file lacks. To grade one again, delete its line.
"""

import argparse
import json
import math
import random
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from pathlib import Path

from benchmarks.common import describe, positive, print_table, progress, share
from benchmarks.gpu_verdicts import Store
from kernelgym import Grader, Task, Verdict
from kernelgym.config import GraderConfig
from kernelgym.tasks.problems.loading import DEFINITION, WORKLOADS, Problem, load
from kernelgym.tasks.problems.signature import literals_of, signature_of
from kernelgym.tasks.workloads import workloads_of
from rewards.verdict import Status

CONFIG = GraderConfig(device="sim", gpu="mi350x", protocol="sol", skip_checks=("all",))
LABELS = ("passed", "wrong on some workloads", "wrong on all", "raised an error")
UNJUDGED = (Status.UNVERIFIED, Status.TASK_ERROR, Status.TIMEOUT, Status.INFRA_ERROR)
_IN_KERNEL = re.compile(r'File "[^"]*/kernel\.py"')


@dataclass(frozen=True)
class Attempt:
    name: str
    number: int  # of its problem
    problem: Problem
    source: str
    statuses: Mapping[str, str]  # the GPU's, by workload. Empty if the import failed

    @property
    def passed(self) -> bool:
        return self.label == LABELS[0]

    @property
    def label(self) -> str:
        found = set(self.statuses.values())
        if not found or "RUNTIME_ERROR" in found:
            return LABELS[3]
        return LABELS[0] if found == {"PASSED"} else LABELS[1] if "PASSED" in found else LABELS[2]

    @property
    def solution(self) -> str:
        spec = {"languages": ["triton"], "entry_point": "kernel.py::run", "destination_passing_style": False}
        return json.dumps({"spec": spec, "sources": [{"path": "kernel.py", "content": self.source}]})


Graded = Sequence[tuple[Attempt, Verdict]]


def read_attempts(checkout: Path, problems: Path) -> tuple[list[Attempt], int]:
    """The distinct attempts that have a verdict, and the number of those that have only the harness's own crash."""
    known = {}
    for file in problems.glob("*/metadata.json"):
        about = json.loads(file.read_text())
        workloads = checkout / "artifacts/05/workloads" / about["subset"] / about["name"] / WORKLOADS
        known[f"{about['subset']}__{about['name']}"] = about["task_id"], Problem(file.with_name(DEFINITION), workloads)
    found, crashed = dict[tuple[int, str], Attempt](), set[tuple[int, str]]()
    for kernel in sorted(checkout.glob("artifacts/10/*/trajectory/*/kernel-*.py")):
        stamp, source = kernel.stem.removeprefix("kernel-"), kernel.read_text()
        result = kernel.with_name(f"eval-{stamp}.json")
        if "triton.jit" not in source or not result.exists() or kernel.parent.name not in known:
            continue
        (number, problem), record = known[kernel.parent.name], json.loads(result.read_text())
        if record["ok"] or _IN_KERNEL.search(record["error"]):
            statuses = {row["workload_uuid"]: row["status"] for row in record["per_workload"]}
            found.setdefault((number, source), Attempt(f"{number}/{stamp}", number, problem, source, statuses))
        else:
            crashed.add((number, source))
    return list(found.values()), len(crashed - found.keys())


def by_problem(attempts: Sequence[Attempt]) -> list[list[Attempt]]:
    ordered = sorted(attempts, key=lambda attempt: (attempt.number, attempt.name))
    return [list(group) for _, group in groupby(ordered, key=lambda attempt: attempt.number)]


def sample(attempts: Sequence[Attempt], passes: int, seed: int) -> list[Attempt]:
    """Every failure, and passes that are drawn from the problems in turn. A larger sample includes a smaller one."""
    draws, groups = random.Random(seed), by_problem([attempt for attempt in attempts if attempt.passed])
    in_order = list(groups)
    draws.shuffle(groups)
    for group in in_order:
        draws.shuffle(group)
    drawn = [attempt for turn in zip_longest(*groups) for attempt in turn if attempt]
    return [attempt for attempt in attempts if not attempt.passed] + drawn[:passes]


def at_extremes(problem: Problem) -> Task:
    """A problem's task, with only its smallest and its largest workload."""
    task = load(problem)
    signature, constants = signature_of(task.source), literals_of(task.source)
    assert signature
    tensors = [*signature.inputs.values(), *signature.outputs.values()]
    axes = [signature.axes({**constants, **spec.axes}) for spec in workloads_of(task)]
    elements = [sum(math.prod(tensor.sizes(sizes)) for tensor in tensors) for sizes in axes]
    lines = [line for line in problem.workloads.read_text().splitlines() if line.strip()]
    with tempfile.TemporaryDirectory() as folder:
        chosen = dict.fromkeys(lines[elements.index(extreme(elements))] for extreme in (min, max))
        (file := Path(folder, WORKLOADS)).write_text("\n".join(chosen))
        return load(Problem(problem.definition, file))


def grade(attempts: Sequence[Attempt], file: Path | None) -> Iterator[tuple[Attempt, Verdict]]:
    store = Store(file, CONFIG)
    with Grader(**CONFIG.model_dump(exclude_defaults=True)) as grader:
        for group in by_problem(attempts):
            waiting = [attempt for attempt in group if attempt.name not in store.verdicts]
            task = at_extremes(group[0].problem) if waiting else None
            for attempt in waiting:
                assert task
                started = time.monotonic()
                store.add(attempt.name, grader.grade(task, attempt.solution))
                progress(f"{attempt.name} took {time.monotonic() - started:.0f} s")
            yield from ((attempt, store.verdicts[attempt.name]) for attempt in group)


def report(graded: Graded) -> None:
    counts = Counter((attempt.label, verdict.status) for attempt, verdict in graded)
    statuses = sorted({status for _, status in counts})
    print_table(["GPU", *statuses], ([label, *(str(counts[label, s]) for s in statuses)] for label in LABELS))

    def agreement(part: Graded) -> list[str]:
        kinds = ((True, False), (True,), (False,))
        return [share(v.correct == a.passed for a, v in part if a.passed in kind) for kind in kinds]

    parts = {
        "All": graded,
        "Odd-numbered problems": [(a, v) for a, v in graded if a.number % 2],
        "Even-numbered problems": [(a, v) for a, v in graded if not a.number % 2],
        "Those that sim could judge": [(a, v) for a, v in graded if v.status not in UNJUDGED],
    }
    print()
    print_table(["Attempts", "Agree", "Passes", "Failures"], ([name, *agreement(part)] for name, part in parts.items()))
    missed = [(a, v) for a, v in graded if v.correct and not a.passed]
    elsewhere = share(all(a.statuses.get(w.id or "") == "PASSED" for w in v.workloads) for a, v in missed)
    print(f"\nOf the failures that sim accepts, {elsewhere} passed the graded workloads on the GPU too.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("attempts", type=Path)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--passes", type=positive, default=50, metavar="N", help="in the sample (default: 50)")
    parser.add_argument("--seed", type=int, default=0, help="of the sample (default: 0)")
    parser.add_argument("--half", choices=("even", "odd"), help="grade only the problems with such numbers")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the verdicts here, and resume from them")
    args = parser.parse_args()
    attempts, crashed = read_attempts(args.attempts, args.problems)
    if not attempts:
        sys.exit(f"{args.attempts} has no attempts at the problems in {args.problems}.")
    failures = sum(not attempt.passed for attempt in attempts)
    print(f"{len(attempts)} attempts, of which {failures} failed. On {crashed} more, the harness crashed.\n")
    chosen = [a for a in sample(attempts, args.passes, args.seed) if args.half in (None, ("even", "odd")[a.number % 2])]
    graded = list(grade(chosen, args.store))
    report(graded)
    differing = (f"{a.name} ({a.label}): {describe(v)}" for a, v in graded if v.correct != a.passed and a.number % 2)
    print("\nNot as on the GPU, in odd-numbered problems. The others are held out:", *differing, sep="\n  ")


if __name__ == "__main__":
    main()
