"""What a timed call charges a tiny kernel, with and without the two warm calls before it.

The kernel's own time is negligible, so the figure is that of launching it from Python. It runs on a GPU, or on the
stand-in driver, whose kernels take no time and whose events hold the host's clock:

    .venv-cuda-standin/bin/python tests/standin/run.py python -m benchmarks.warm_launch

Cold and warm verdicts take turns, and each figure is the median over them.
"""

import argparse
import statistics
import sys
from unittest.mock import patch

from benchmarks.common import describe, positive, print_table
from kernelgym import Grader, Task, Verdict
from kernelgym.envs.prompts import example_solution
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader import runner_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--verdicts", type=positive, default=9, help="of each kind (default: 9)")
    args = parser.parse_args()
    task, limits = Task.from_file(EXAMPLE_TASK), {"cold": 0, "warm": runner_session.LONG_CALL_MS}
    verdicts: dict[str, list[Verdict]] = {kind: [] for kind in limits}
    with Grader(device="cuda", cache=False, reference_seconds=0) as grader:
        for kind in [*limits] * args.verdicts:
            with patch.object(runner_session, "LONG_CALL_MS", limits[kind]):
                verdicts[kind].append(verdict := grader.grade(task, example_solution("triton")))
            if not verdict.correct:
                sys.exit(describe(verdict))
    rows = []
    for name, field in ("One Triton launch", "solution_ms"), ("PyTorch's add and relu", "reference_ms"):
        cold, warm = (statistics.median(1000 * getattr(each, field) for each in verdicts[kind]) for kind in limits)
        rows.append((name, f"{cold:.0f}", f"{warm:.0f}", f"{cold / warm:.1f}x"))
    print(verdict.gpu)
    print_table(("Call", "Cold, µs", "Warm, µs", "Cold over warm"), rows)


if __name__ == "__main__":
    main()
