"""Does the `cpu` device measure truly, and is a C++ verdict sooner than a plain build?

    python -m benchmarks.cpp [--verdicts N] [--builds N]

The task is `(x * 2 + 1).relu() * x` on 4 MB. Identical code is the task as its own solution, with the hacking checks
off. For the build, the prompt's example gets a whole `strict` verdict from a warm grader, in turns with `load_inline`
of the same source into an empty folder, in a process that has imported torch. That side needs ninja.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.common import positive, print_table
from kernelgym import Grader, Task, Verdict
from kernelgym.config import GraderConfig
from kernelgym.envs.prompts import example_solution
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.messages import BuildArtefacts, GradeRequest
from tests.support.cpp_kernels import ELEMENTWISE, solution

CLOCK = "import itertools; time.perf_counter = time.monotonic = itertools.count(step=1e-9).__next__"
KERNELS = {
    "fused": solution("return ext.fused(x)"),
    "cache-hostile": solution("return ext.hostile(x)"),
    "ATen inside": solution("return ext.aten(x)"),
    "fused, left on a thread": solution("return ext.left_on_a_thread(x, 0)"),
    "cache-hostile, patched clock": solution("return ext.hostile(x)", CLOCK),
    "replayed when timed": solution("return ext.replay(x)"),
}
PLAIN = """import os, sys, time, torch.utils.cpp_extension
os.environ["TORCH_EXTENSIONS_DIR"], started = sys.argv[1], time.monotonic()
exec(sys.stdin.read())
print(time.monotonic() - started)"""


def kernels(grader: Grader) -> None:
    compiler = Compiler(GraderConfig(backend="cpp"))
    built = compiler.build(grader.worker.prepare(ELEMENTWISE), GradeRequest(ELEMENTWISE, KERNELS["fused"])).result
    compiler.close()
    assert isinstance(built, BuildArtefacts), built
    rows = []
    for name, code in KERNELS.items():
        verdict = grader.worker.judge(GradeRequest(ELEMENTWISE, code, built=built)).result
        assert isinstance(verdict, Verdict)
        interval = "{:.2f} to {:.2f}".format(*verdict.speedup_interval) if verdict.speedup_interval else ""
        rows.append((name, verdict.status, f"{verdict.speedup:.2f}" if verdict.speedup else "", interval))
    print_table(("Kernel", "Status", "Speedup", "Interval"), rows)


def against_itself(count: int) -> None:
    with Grader(backend="cpp", cache=False, skip_checks=["all"]) as grader:
        verdicts = [grader.grade(ELEMENTWISE, f"{ELEMENTWISE.source}\nModelNew = Model") for _ in range(count)]
    speedups = sorted(verdict.speedup or 0.0 for verdict in verdicts)
    holding = sum(low <= 1 <= high for low, high in filter(None, (verdict.speedup_interval for verdict in verdicts)))
    within, spread = sum(0.9 <= speedup <= 1.1 for speedup in speedups), statistics.pstdev(speedups)
    print(f"Identical code: {within} of {count} within 0.9 to 1.1, from {speedups[0]:.3f} to {speedups[-1]:.3f}.")
    print(f"The standard deviation is {spread:.3f}, and {holding} of the intervals hold 1.")


def builds(grader: Grader, count: int) -> None:
    task, code, ours, theirs = Task.from_file(EXAMPLE_TASK), example_solution("cpp"), [], []
    for _ in range(count):
        started = time.monotonic()
        assert (verdict := grader.grade(task, code)).correct, verdict.feedback
        ours.append(time.monotonic() - started)
        with tempfile.TemporaryDirectory() as folder:
            theirs.append(float(subprocess.check_output([sys.executable, "-c", PLAIN, folder], input=code, text=True)))
    verdict_s, plain_s = statistics.median(ours), statistics.median(theirs)
    print(f"A verdict takes {verdict_s:.1f} s and a plain build {plain_s:.1f} s: {verdict_s / plain_s:.2f} of it.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verdicts", type=positive, default=40, metavar="N", help="of identical code")
    parser.add_argument("--builds", type=positive, default=2, metavar="N", help="on each side")
    arguments = parser.parse_args()
    with Grader(backend="cpp", cache=False) as grader:
        kernels(grader)
        builds(grader, arguments.builds)
    against_itself(arguments.verdicts)


if __name__ == "__main__":
    main()
