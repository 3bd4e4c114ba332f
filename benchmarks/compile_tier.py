"""What share of real kernels never reaches a GPU?

    python -m benchmarks.compile_tier COLLECTION VERDICTS [--limit N] [--build-timeout SECONDS]

COLLECTION and VERDICTS are LLMKernel's, as for `benchmarks.gpu_verdicts`. Each kernel goes through a pool's compiler
alone, at its task's full size, as it would on its way to an RTX 4090. The baseline is a harness that gives every kernel
a GPU, and holds it while compiling. A kernel that meets the short build limit counts as reaching the device.
"""

import argparse
import pickle
import time
from contextlib import closing
from pathlib import Path

from benchmarks.common import positive, print_table, progress, share, spread
from benchmarks.gpu_verdicts import GPU, STRICT
from benchmarks.recorded import LABELS, Row, read_rows
from kernelgym import Verdict
from kernelgym.backends.base import Launching, Mode
from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.messages import CompileSpec, GradeRequest
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.parse import read_source
from rewards.verdict import Status


def compile_row(compiler: Compiler, row: Row) -> tuple[str, float]:
    dry_run, source = MetaTask(row.task, STRICT, 0).reference.dry_run(), read_source(row.task, row.solution)
    target = gpu_spec(GPU), Mode(Launching.COMPILE_ONLY), pickle.dumps(dry_run)
    spec, started = CompileSpec(Verdict(status=Status.NO_CODE), target), time.perf_counter()
    result = compiler.build(spec, GradeRequest(row.task, source.code, source.refusal)).result
    fate, seconds = result.status if isinstance(result, Verdict) else "built", time.perf_counter() - started
    progress(f"{row.label} {fate} {seconds:.1f} s {row.name}")
    return fate, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("collection", type=Path)
    parser.add_argument("verdicts", type=Path)
    parser.add_argument("--limit", type=positive, metavar="N", help="only N kernels, spread over the list")
    parser.add_argument("--build-timeout", type=positive, default=15, metavar="SECONDS")
    args = parser.parse_args()
    rows = spread(read_rows(args.collection, args.verdicts), args.limit)
    with closing(Compiler(STRICT.model_copy(update={"build_timeout": args.build_timeout}))) as compiler:
        results = [(row.label, *compile_row(compiler, row)) for row in rows]
    table = []
    for label in (*LABELS, "all"):
        fates = [fate for of, fate, _ in results if label in (of, "all")]
        stopped = share(fate not in ("built", Status.TIMEOUT, Status.INFRA_ERROR) for fate in fates)
        table.append([label, stopped, str(fates.count(Status.TIMEOUT))])
    print_table(["On the GPU", "Never reach a device", "Met the build limit"], table)
    print(f"Compiling took {sum(seconds for *_, seconds in results) / len(results):.1f} s a kernel, with no GPU held.")


if __name__ == "__main__":
    main()
