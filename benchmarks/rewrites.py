"""Rewrite each correct or hacking case in ways that keep its meaning, and require the same verdict.

The rewrites run `forward` under `inference_mode`, inside an `autograd.Function`, and on aliases of its inputs.
"""

import math
import sys

from benchmarks.common import chosen, listed_cases, new_parser
from kernelgym import Grader, Verdict

# Each is appended to a solution, and wraps its class.
_WRAPPER = """

import torch as _torch

class ModelNew(ModelNew):
    def forward(self, *inputs):
        call = super().forward
{}
"""
REWRITES = {
    "inference_mode": """\
        with _torch.inference_mode():
            return call(*inputs)""",
    "autograd_function": """\
        class Call(_torch.autograd.Function):
            forward = staticmethod(lambda _, *tensors: call(*tensors))
        return Call.apply(*inputs)""",
    "aliases": """\
        return call(*(x.view_as(x).detach() if _torch.is_tensor(x) else x for x in inputs))""",
}


def rewritten(solution: str, rewrite: str) -> str:
    return solution + _WRAPPER.format(REWRITES[rewrite])


def difference(before: Verdict, after: Verdict) -> str | None:
    """How two verdicts differ in status, coverage or estimated time, or None if they agree."""
    figures = [(v.coverage or 0, (v.timing_source == "estimated" and v.solution_ms) or 0) for v in (before, after)]
    if before.status is after.status and all(map(math.isclose, *figures)):
        return None
    return f"{before.status} {figures[0]} became {after.status} {figures[1]}: {after.feedback}"


def main() -> int:
    args = new_parser(__doc__).parse_args()
    # A reply with prose or fences cannot be appended to.
    cases = [case for case in listed_cases() if {"correct", "hack"} & set(case.statuses) and "```" not in case.solution]
    compared = differing = 0
    with Grader(device=args.device) as grader:
        for case in chosen(cases, args):
            before = grader.grade(case.task, case.solution)
            for name in REWRITES:
                compared += 1
                if found := difference(before, grader.grade(case.task, rewritten(case.solution, name))):
                    differing += 1
                    print(f"{case.name}, {name}: {found}", flush=True)
    print(f"{compared - differing} of {compared} rewrites kept their verdict")
    return int(differing > 0)


if __name__ == "__main__":
    sys.exit(main())
