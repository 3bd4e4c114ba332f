"""The baseline of `cost.py`: one verdict by KernelBench's method, on the task.py and solution.py in this folder.

It compares outputs on five inputs that are drawn on the CPU and copied over, and times 100 calls on a sixth. It does
not time the reference, trace, or profile, so it does less than the grader.
"""

import sys
from importlib import import_module
from statistics import fmean
from typing import Any

import torch

CHECKS, WARM_UP_CALLS, TIMED_CALLS = 5, 3, 100
TOLERANCE = 1e-4
FLUSH_BYTES = 2**28


@torch.no_grad()
def main(device: str) -> None:
    task, solution = import_module("task"), import_module("solution")
    reference, model = (build(*task.get_init_inputs()).to(device) for build in (task.Model, solution.ModelNew))

    def draw(seed: int) -> list[Any]:
        torch.manual_seed(seed)
        return [x.to(device) for x in task.get_inputs()]

    for seed in range(CHECKS):
        inputs = draw(seed)
        if (~torch.isclose(reference(*inputs), model(*inputs), atol=TOLERANCE, rtol=TOLERANCE)).any():
            sys.exit("The new process found the kernel wrong.")
    inputs = draw(CHECKS)
    for _ in range(WARM_UP_CALLS):
        model(*inputs)
    if device == "cuda":
        mean = fmean(_time(model, inputs) for _ in range(TIMED_CALLS))
        print(f"In a new process the kernel takes {mean:.3g} ms")


def _time(model: Any, inputs: list[Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(FLUSH_BYTES, dtype=torch.uint8, device="cuda")  # this evicts the inputs from the L2 cache
    start.record()
    model(*inputs)
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end))


if __name__ == "__main__":
    main(sys.argv[1])
