"""Does `sim` order two kernels for one task as a GPU did?

    python -m benchmarks.pairs COLLECTION VERDICTS KERNELBENCH [--pairs N] [--store FILE]
    python -m benchmarks.pairs COLLECTION --even KERNELBENCH [--pairs N] [--store FILE]

The arguments are those of `benchmarks.gpu_verdicts` for DLBlas. `--even` takes the kernels for even-numbered tasks
from the collection's own records, in place of a list. No constant of the estimate is fitted on those.

A pair is two passes that the GPU timed at least 1.5x apart, the slower over 0.15 ms. Pairs are drawn from the tasks in
turn, and no kernel is in two. Both kernels are graded in full, and a pair with any verdict but `correct` is wrong.
"""

import argparse
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, zip_longest
from pathlib import Path

from benchmarks.common import describe, positive, print_table, share
from benchmarks.gpu_verdicts import DLBLAS, grade
from benchmarks.recorded import Row, even_passes, read_rows
from kernelgym import UserError, Verdict

APART, LEAST_MS = 1.5, 0.15
Pair = tuple[Row, Row]  # the faster first


def is_pair(faster_ms: float | None, slower_ms: float | None) -> bool:
    return bool(faster_ms and slower_ms and slower_ms >= APART * faster_ms and slower_ms > LEAST_MS)


def passes_by_task(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each task's distinct passes, from the fastest."""
    found: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row.passed and row.kernel_ms:
            found.setdefault(row.task.name, {}).setdefault(row.solution, row)
    return {task: sorted(passes.values(), key=lambda row: row.kernel_ms or 0) for task, passes in found.items()}


def draw_pairs(rows: Sequence[Row], count: int, seed: int) -> list[Pair]:
    draws = random.Random(seed)

    def of_one_task(passes: list[Row]) -> Iterator[Pair]:
        pairs, used = [(a, b) for a, b in combinations(passes, 2) if is_pair(a.kernel_ms, b.kernel_ms)], set[str]()
        for pair in draws.sample(pairs, len(pairs)):
            if used.isdisjoint(names := [row.name for row in pair]):
                used.update(names)
                yield pair

    tasks = list(passes_by_task(rows).values())
    rounds = zip_longest(*map(of_one_task, draws.sample(tasks, len(tasks))))
    return sorted(islice(filter(None, chain.from_iterable(rounds)), count), key=lambda pair: pair[0].task.name)


def outcome(faster: Verdict, slower: Verdict) -> str:
    if not (faster.correct and slower.correct and faster.solution_ms and slower.solution_ms):
        return "not judged"
    return "right" if faster.solution_ms < slower.solution_ms else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collection", type=Path)
    parser.add_argument("paths", type=Path, nargs="+", metavar="[VERDICTS] KERNELBENCH")
    parser.add_argument("--even", action="store_true", help="use the even-numbered tasks")
    parser.add_argument("--pairs", type=positive, default=40, metavar="N", help="(default: 40)")
    parser.add_argument("--seed", type=int, default=0, help="of the draw (default: 0)")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the verdicts here, and resume from them")
    parser.add_argument("--build-timeout", type=positive, metavar="SECONDS", help="in place of the grader's default")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")
    args = parser.parse_intermixed_args()
    if len(args.paths) != (1 if args.even else 2):
        parser.error("give either VERDICTS or --even, and then KERNELBENCH")
    try:
        rows = even_passes(args.collection, *args.paths) if args.even else read_rows(args.collection, *args.paths)
    except UserError as error:
        sys.exit(str(error))
    pairs = draw_pairs(rows, args.pairs, args.seed)
    config = DLBLAS.model_copy(update={"build_timeout": float(args.build_timeout or DLBLAS.build_timeout)})
    graded = grade(list(chain.from_iterable(pairs)), config, args.workers, args.store)
    verdicts = {row.name: verdict for row, verdict in graded}
    outcomes = [outcome(verdicts[faster.name], verdicts[slower.name]) for faster, slower in pairs]
    counts = Counter(outcomes)
    tasks = len({faster.task.name for faster, _ in pairs})
    figures = [share(found == "right" for found in outcomes), str(counts["wrong"]), str(counts["not judged"])]
    print_table(["Tasks", "Ordered rightly", "Wrongly", "Not judged"], [[str(tasks), *figures]])
    for pair, found in zip(pairs, outcomes, strict=True):
        if found != "right":
            print(f"\n{pair[0].task.name}: {found}")
            for row in pair:
                verdict = verdicts[row.name]
                said = f"{verdict.solution_ms:.3g} ms" if verdict.solution_ms else describe(verdict)
                print(f"  {Path(row.name).stem}: {row.kernel_ms} ms on the GPU, and on sim {said}")


if __name__ == "__main__":
    main()
