"""What does a verdict on 16 workloads cost, beside a verdict on one of them?

    python -m benchmarks.workloads [--device sim|cuda] [--only NAME ...] [--repeats N]

Each row is a built-in task with its honest solution, at 16 numbers of rows. The baseline is the mean time of a whole
verdict on one of those workloads, over four of them that span the list. Each side has prepared its tasks before, as in
training, and neither has a compiled kernel or a verdict to reuse. `First` is the time to prepare all 16.
"""

import statistics
import sys
import time

from benchmarks.common import Case, builtin_cases, chosen, new_parser, positive, print_table, progress
from kernelgym import Grader, Task
from kernelgym.tasks.workloads import WorkloadSpec, at_workload

SIZES = {
    "small": (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 20, 24, 31, 32),
    "real": (1, 7, 16, 34, 64, 128, 170, 512, 1000, 1024, 2048, 4096, 8192, 8804, 11832, 16384),
}
AXES = {"softmax": "ROWS", "rms_norm": "TOKENS", "gelu_residual": "TOKENS"}


def seconds(grader: Grader, task: Task, solution: str) -> float:
    started = time.perf_counter()
    verdict = grader.grade(task, solution)
    if verdict.status != ("correct" if solution else "no_code"):
        sys.exit(f"{task.name} is {verdict.status}: {verdict.feedback}")
    return time.perf_counter() - started


def compare(grader: Grader, case: Case, kind: str, repeats: int) -> list[str]:
    listed = [{AXES[case.name]: size} for size in SIZES[kind]]
    whole = Task(case.name, f"{case.task.source}\nWORKLOADS = {listed}\n")
    singles = [at_workload(case.task, WorkloadSpec.model_validate({"axes": axes})) for axes in listed[2::4]]
    first = seconds(grader, whole, "")
    for task in whole, *singles:
        seconds(grader, task, case.solution)
    ones, sixteens = [], []
    for _ in range(repeats):
        ones.append(statistics.mean(seconds(grader, task, case.solution) for task in singles))
        sixteens.append(seconds(grader, whole, case.solution))
    one, sixteen = statistics.median(ones), statistics.median(sixteens)
    row = [case.name, kind, f"{first:.1f} s", f"{one:.2f} s", f"{sixteen:.2f} s", f"{sixteen / one:.1f}"]
    progress(" ".join(row))
    return row


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--repeats", type=positive, default=3, metavar="N")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    args = parser.parse_args()
    cases = chosen([case for case in builtin_cases() if case.name in AXES], args)
    with Grader(device=args.device, cache=False) as grader:
        rows = [compare(grader, case, kind, args.repeats) for kind in args.sizes for case in cases]
    print_table(["Task", "Sizes", "First", "One", "Sixteen", "Ratio"], rows)


if __name__ == "__main__":
    main()
