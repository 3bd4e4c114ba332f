"""The peak device memory of a whole verdict on each of KernelBench's Level 1 tasks, on the stand-in CUDA driver.

This is no GPU run. PyTorch's real allocator works on a card that keeps accounts and computes nothing, so cuDNN's
workspaces are missing, and no value is checked. Each solution has the shape of an honest one: it holds the task's
weights, allocates the outputs, and launches one Triton kernel for each. One grader takes the tasks in turn, those that
are estimated to need most first. The peak is over all processes, with their contexts and the float64 run of the
reference, which is skipped where it does not fit. The exit code is 1 unless every verdict is `correct`.

    .venv-cuda-standin/bin/python tests/standin/run.py --gb 80 python -m benchmarks.device_memory KERNELBENCH
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.common import describe, positive, print_table, progress
from kernelgym import Grader, Task
from kernelgym.config import GraderConfig
from kernelgym.grader.executors.gpu_memory import GB, needed_bytes
from kernelgym.grader.meta_task import MetaTask
from tests.standin.run import Card

SOLUTION = """
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at % 16) + 1, mask=at < n)

class ModelNew(Model):
    def forward(self, x, *others):
        outputs = [torch.empty(shape, dtype=getattr(torch, dtype), device=x.device) for dtype, shape in {outputs}]
        for out in outputs:
            kernel[(triton.cdiv(out.numel(), 1024),)](x, out, out.numel(), BLOCK=1024)
        return outputs
"""


def honest_shaped(sketch: MetaTask) -> str:
    """It takes the memory that a fused solution would. Its values are wrong, which the stand-in cannot show."""
    assert sketch.forward
    outputs = [(spec.dtype, spec.shape) for spec in sketch.forward.outputs]
    return f"{sketch.task.source}\n{SOLUTION.format(outputs=outputs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of ScalingIntelligence/KernelBench")
    parser.add_argument("--only", nargs="+", metavar="NUMBER", help="run only the tasks with these numbers")
    parser.add_argument("--limit", type=positive, metavar="N", help="run only the N largest")
    parser.add_argument("--reuse-gb", type=float, default=GraderConfig().reuse_gb, help="the grader's reuse_gb")
    args = parser.parse_args()
    if not os.environ.get("KERNELGYM_STANDIN"):
        parser.error("it runs only on the stand-in driver. --help has the command")
    files = {path.name.partition("_")[0]: path for path in (args.checkout / "KernelBench" / "level1").glob("*.py")}
    if missing := set(args.only or ["1"]) - set(files):
        parser.error(f"{args.checkout} has no KernelBench/level1/{min(missing)}_*.py")
    sketches = [MetaTask(Task.from_file(files[number]), GraderConfig(), 0) for number in args.only or sorted(files)]
    needs = {sketch: needed_bytes(sketch) / GB for sketch in sketches}
    card: Any = Card()  # type: ignore[no-untyped-call]
    rows, correct = [], 0
    with Grader(device="cuda", reuse_gb=args.reuse_gb) as grader:
        for sketch in sorted(needs, key=lambda sketch: -needs[sketch])[: args.limit]:
            card.reset(grader.worker.device.gpu.memory_gb)
            verdict = grader.grade(sketch.task, honest_shaped(sketch))
            correct += verdict.correct
            outcome = "correct" if verdict.correct else describe(verdict)
            rows.append((sketch.task.name, f"{needs[sketch]:.1f}", f"{card.peak / GB:.1f}", outcome))
            progress(" ".join(rows[-1]))
        print_table(("Task", "Estimated need, GiB", "Peak, GiB", "Verdict"), rows)
        print(
            f"{correct} of {len(rows)} got through {grader.worker.device.gpu.memory_gb:g} GiB on the stand-in driver."
        )
    sys.exit(correct < len(rows))


if __name__ == "__main__":
    main()
