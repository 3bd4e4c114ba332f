"""The memory traffic of comparing an output that is right, as a multiple of the output's bytes.

A dispatch mode adds up, for every operator that is not a view or an allocation, the bytes of each tensor that it reads
and of each that it writes. That is what a GPU would move, and it needs none. The baseline is the exact float64 test on
every element, which the grader runs only on rows that its quick pass cannot clear. Times are this machine's CPU's.

The expected output is normal noise. The solution's is off by up to half the tolerance, and then rounded to its type.
The exit code is 1 if any comparison moves more than 8 times the output's bytes.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import torch

from benchmarks.common import print_table
from kernelgym.grader.correctness.compare import Tolerance, excesses, value_mismatch
from kernelgym.grader.correctness.protocols import PROTOCOLS
from kernelgym.grader.correctness.tolerance import FLOOR
from kernelgym.runner import operators
from kernelgym.runner.dispatch import OperatorWatch
from rewards.evidence import OpKind

MOST = 8
SHAPE = (8, 64, 97, 101)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


def bytes_moved(work: Callable[[], object]) -> int:
    total = 0

    def count(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal total
        result = func(*args, **kwargs)
        if not operators.is_view(func) and operators.kind_of(func) is not OpKind.ALLOCATE:
            given = operators.tensors_in((args, {name: value for name, value in kwargs.items() if name != "out"}))
            total += sum(x.nbytes for x in (*{id(x): x for x in given}.values(), *operators.tensors_in(result)))
        return result

    with OperatorWatch(count):
        work()
    return total


def measure(dtype: torch.dtype, protocol: str, layout: str, shape: Sequence[int] = SHAPE) -> tuple[list[float], float]:
    """The traffic of the exact test and of the grader's, and how many times as fast the grader's is."""
    draws = torch.Generator().manual_seed(0)
    expected = torch.randn(shape, generator=draws).to(dtype, memory_format=LAYOUTS[layout])
    strict = Tolerance(FLOOR[dtype], FLOOR[dtype])  # at its tightest, since the root mean square is 1
    tolerance = strict if protocol == "strict" else PROTOCOLS[protocol].fixed_tolerance(expected)
    allowed = tolerance.atol + tolerance.rtol * expected.float().abs()
    actual = (expected + allowed * (torch.rand(shape, generator=draws) - 0.5)).to(dtype).contiguous()

    def exact() -> None:
        assert not sum(int((excess > 1).sum()) for excess in excesses(actual, expected, tolerance))

    def graders() -> None:
        assert value_mismatch([actual], [expected], [tolerance]) is None

    traffic = [bytes_moved(work) / expected.nbytes for work in (exact, graders)]
    return traffic, _seconds(exact) / _seconds(graders)


def _seconds(work: Callable[[], None]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    rows, worst = [], 0.0
    for dtype, protocol, layout in product(DTYPES, ("strict", "kernelbench"), LAYOUTS):
        (exact, graders), speedup = measure(dtype, protocol, layout)
        name = str(dtype).removeprefix("torch.")
        rows.append((name, protocol, layout, f"{exact:.1f}x", f"{graders:.2f}x", f"{speedup:.1f}x"))
        worst = max(worst, graders)
    print_table(("Type", "Tolerance", "Reference's layout", "Exact test", "Grader", "As fast, on this CPU"), rows)
    sys.exit(worst > MOST)


if __name__ == "__main__":
    main()
