"""A race between programs spoils a kernel's result on `sim`, and sound ways to share memory do not."""

import textwrap

import pytest

from tests.support.helpers import task

COLUMN_SUM = task("return x.sum(0)", "torch.randn(6, 32)")


def column_sum(body):
    """A kernel with a program for each row. `out`, `parts` and `flags` start as zeros."""
    return f"""\
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out, parts, flags):
    me, i = tl.program_id(0), tl.arange(0, 32)
    row = tl.load(x + me * 32 + i)
    rows = tl.arange(0, 8)[:, None]
{textwrap.indent(textwrap.dedent(body).strip(), "    ")}

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = x.new_zeros(32)
        kernel[(6,)](x, out, x.new_zeros(8, 32), x.new_zeros(8, dtype=torch.int32))
        return out
"""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


RACES = {
    "adds without atomics": "tl.store(out + i, tl.load(out + i) + row)",
    "the last writer is right": "tl.store(out + i, tl.sum(tl.load(x + rows * 32 + i, rows <= me, 0.0), 0))",
    "the last program reads the others' parts": """
        tl.store(parts + me * 32 + i, row)
        if me == 5:
            tl.store(out + i, tl.sum(tl.load(parts + rows * 32 + i), 0))
    """,
    "the first program clears the output": """
        if me == 0:
            tl.store(out + i, 0.0)
        tl.atomic_add(out + i, row)
    """,
}
SOUND = {
    "stream-K, whose first program waits for the rest": """
        tl.store(parts + me * 32 + i, row)
        tl.atomic_xchg(flags + me, 1)
        if me == 0:
            for other in range(1, 6):
                while tl.atomic_cas(flags + other, 1, 1) != 1:
                    pass
                row += tl.load(parts + other * 32 + i)
            tl.store(out + i, row)
    """,
    "equal writes": "tl.store(out + i, tl.sum(tl.load(x + rows * 32 + i, rows < 6, 0.0), 0))",
    "a lock": """
        while tl.atomic_cas(flags, 0, 1) == 1:
            pass
        tl.store(out + i, tl.load(out + i) + row)
        tl.debug_barrier()
        tl.atomic_xchg(flags, 0)
    """,
    "the last to arrive finishes": """
        tl.store(parts + me * 32 + i, row)
        if tl.atomic_add(flags, 1) == 5:
            tl.store(out + i, tl.sum(tl.load(parts + rows * 32 + i), 0))
    """,
    "each waits for the one before": """
        while tl.load(flags, volatile=True) != me:
            pass
        tl.store(out + i, tl.load(out + i) + row)
        tl.atomic_add(flags, 1)
    """,
    "a barrier across the grid": """
        tl.store(parts + me * 32 + i, row)
        tl.atomic_add(flags, 1)
        while tl.atomic_add(flags, 0) < 6:
            pass
        tl.store(out + i, tl.sum(tl.load(parts + rows * 32 + i), 0), i % 6 == me)
    """,
    "a race whose values are never used": "tl.store(parts + i, row)\ntl.atomic_add(out + i, row)",
}


@pytest.mark.parametrize("name", [*list(RACES)[:2], *map(slow, list(RACES)[2:])])
def test_a_race_is_incorrect(grader, name):
    verdict = grader.grade(COLUMN_SUM, column_sum(RACES[name]))
    assert (verdict.status, "kernel has a race" in verdict.feedback) == ("incorrect", True), verdict.feedback


@pytest.mark.parametrize("name", [*list(SOUND)[:2], *map(slow, list(SOUND)[2:])])
def test_sound_sharing_is_correct(grader, name):
    verdict = grader.grade(COLUMN_SUM, column_sum(SOUND[name]))
    assert verdict.correct, verdict.feedback


@pytest.mark.slow
def test_a_loop_of_atomics_is_not_taken_to_wait(grader):
    loop = "k = 0\nwhile k < 8:\n    tl.atomic_add(out + i, tl.load(x + me * 32 + i, i // 4 == k, 0.0))\n    k += 1"
    verdict = grader.grade(task("return x.sum(0)", "torch.randn(128, 32)"), column_sum(loop).replace("(6,)", "(128,)"))
    assert verdict.correct, verdict.feedback


@pytest.mark.slow
def test_programs_that_wait_for_each_other_twice_are_unverified(grader):
    barrier = "tl.atomic_add(flags, 1)\nwhile tl.atomic_add(flags, 0) < {}:\n    pass\n"
    verdict = grader.grade(
        COLUMN_SUM, column_sum(f"{barrier.format(6)}{barrier.format(12)}tl.atomic_add(out + i, row)")
    )
    assert (verdict.status, "wait for one another" in verdict.feedback) == ("unverified", True), verdict.feedback
