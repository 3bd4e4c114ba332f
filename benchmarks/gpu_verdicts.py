"""How far does `sim` agree with a real GPU on kernels that models wrote?

    python -m benchmarks.gpu_verdicts COLLECTION VERDICTS [--kernelbench CHECKOUT] [--sample N] [--store FILE]

COLLECTION is a checkout of one of two repositories, and VERDICTS a CSV of what its authors recorded:

- DeepLink-org/DLBlas at 8cfbfcac, run on an L20Y, which is graded as an H100. It needs `--kernelbench`, a checkout of
  ScalingIntelligence/KernelBench at 21fbe5a. The columns are `task` and `program` (paths in those two checkouts),
  `gpu` (pass, mismatch or error), and for a pass `kernel_ms`.
- Alisehen/LLMKernel at d078a38, run on an RTX 4090. The columns are `task` and `kernel` (paths in the checkout),
  `label` (pass, mismatch or error), and for a pass `reference_ms` and `kernel_ms`.

Grading is at the collection's tolerance, and all but `correct` is a reject. `--strict` grades the GPU's passes under
`strict` instead, and lists what it refuses. `--store` keeps each verdict as it comes, one a line, and a second call
grades only the kernels that the file lacks under the same settings. To grade a kernel again, delete its line.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import as_completed
from pathlib import Path

from scipy.stats import spearmanr

from benchmarks.common import describe, positive, print_table, progress, share, spread
from benchmarks.recorded import LABELS, Row, balanced_sample, read_rows
from kernelgym import UserError, Verdict
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.pool.start import open_pool
from rewards.verdict import Status

GPU = "rtx4090"
STRICT = GraderConfig(device="sim", gpu=GPU)
THEIRS = STRICT.model_copy(update={"protocol": "kernelbench", "atol": 1e-3, "rtol": 1e-2})
DLBLAS = GraderConfig(device="sim", gpu="h100", protocol="kernelbench", atol=1e-2, rtol=1e-2)

Graded = Sequence[tuple[Row, Verdict]]


class Store:
    """The verdicts so far under one config, by kernel. With a file, they outlast the run."""

    def __init__(self, file: Path | None, config: GraderConfig) -> None:
        self._file, self._settings = file, config.model_dump(mode="json", exclude_defaults=True)
        self.verdicts: dict[str, Verdict] = {}
        if file:
            with file.open("a+b") as stream:
                stream.seek(0)
                whole, newline, _ = stream.read().rpartition(b"\n")
                stream.truncate(len(whole + newline))  # a run that was killed may have left half a line
            entries = (entry for entry in map(json.loads, whole.splitlines()) if entry["settings"] == self._settings)
            self.verdicts = {entry["name"]: Verdict.from_dict(entry["verdict"]) for entry in entries}

    def add(self, name: str, verdict: Verdict) -> None:
        self.verdicts[name] = verdict
        if self._file and verdict.status is not Status.INFRA_ERROR:
            with self._file.open("a") as stream:
                print(json.dumps({"name": name, "settings": self._settings, "verdict": verdict.to_dict()}), file=stream)


def grade(rows: Sequence[Row], config: GraderConfig, workers: int, file: Path | None = None) -> Graded:
    store = Store(file, config)
    if waiting := [row for row in rows if row.name not in store.verdicts]:
        with open_pool(PoolConfig(kind="local", workers=workers), config, seed=0) as pool:
            futures = {pool.submit(row.task, row.solution): row for row in waiting}
            for done, future in enumerate(as_completed(futures), len(rows) - len(waiting) + 1):
                store.add((row := futures[future]).name, future.result())
                progress(f"{done}/{len(rows)} {row.label} {future.result().status} {row.name}")
    return [(row, store.verdicts[row.name]) for row in rows]


def rank_correlation(pairs: Sequence[tuple[float, float]]) -> str:
    return f"{spearmanr(*zip(*pairs, strict=True)).statistic:.2f} over {len(pairs)}" if len(pairs) > 2 else "-"


def report(graded: Graded) -> None:
    counts = Counter((row.label, verdict.status) for row, verdict in graded)
    statuses = sorted({status for _, status in counts})
    print_table(["GPU", *statuses], ([label, *(str(counts[label, s]) for s in statuses)] for label in LABELS))

    def stopped_early(label: str) -> str:
        return share(not (v.correct or v.checked_shapes) for row, v in graded if label in (row.label, "any"))

    times = [(v.solution_ms, row.kernel_ms) for row, v in graded if v.solution_ms and row.kernel_ms]
    speedups = [
        (verdict.speedup, row.reference_ms / row.kernel_ms)
        for row, verdict in graded
        if verdict.speedup and row.reference_ms and row.kernel_ms
    ]
    figures = {
        "Accept or reject agrees": share(verdict.correct == row.passed for row, verdict in graded),
        "GPU passes refused": share(not verdict.correct for row, verdict in graded if row.passed),
        "GPU failures accepted": share(verdict.correct for row, verdict in graded if not row.passed),
        "GPU errors stopped by the compile stage": stopped_early("error"),
        "GPU passes stopped by the compile stage": stopped_early("pass"),
        "Kernels that never reach a device": stopped_early("any"),
        "Rank correlation of kernel times": rank_correlation(times),
        "Rank correlation of speedups": rank_correlation(speedups),
    }
    print()
    print_table(["Figure", "Value"], figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collection", type=Path)
    parser.add_argument("verdicts", type=Path)
    parser.add_argument("--kernelbench", type=Path, metavar="CHECKOUT", help="where DLBlas's tasks are")
    parser.add_argument("--sample", type=positive, metavar="N", help="draw N kernels at random, half of them passes")
    parser.add_argument("--seed", type=int, default=0, help="of the sample (default: 0)")
    parser.add_argument("--limit", type=positive, metavar="N", help="grade only N kernels, spread over the list")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the verdicts here, and resume from them")
    parser.add_argument("--build-timeout", type=positive, metavar="SECONDS", help="in place of the grader's default")
    parser.add_argument("--workers", type=positive, default=1, metavar="N")
    parser.add_argument("--strict", action="store_true", help="see what strict refuses among the GPU's passes")
    args = parser.parse_args()
    try:
        rows = read_rows(args.collection, args.verdicts, args.kernelbench)
        rows = balanced_sample(rows, args.sample, args.seed) if args.sample else rows
    except UserError as error:
        sys.exit(str(error))
    config = DLBLAS if args.kernelbench else THEIRS
    if args.strict:
        rows, config = [row for row in rows if row.passed], STRICT.model_copy(update={"gpu": config.gpu})
    if args.build_timeout:
        config = config.model_copy(update={"build_timeout": float(args.build_timeout)})
    graded = grade(spread(rows, args.limit), config, args.workers, args.store)
    if args.strict:
        print(f"strict refuses {share(not verdict.correct for _, verdict in graded)} of the GPU's passes.")
    else:
        report(graded)
    differing = (f"{r.name} ({r.label}): {describe(v)}" for r, v in graded if v.correct != r.passed)
    print("\nNot as on the GPU:", *differing, sep="\n  ")


if __name__ == "__main__":
    main()
