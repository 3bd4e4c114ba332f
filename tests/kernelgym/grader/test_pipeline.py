"""A solution that fails at any stage gets a verdict, and the later stages do not run."""

import pytest

from kernelgym.grader.correctness.reference import Reference
from tests.support.helpers import HONEST, SWISH, WRONG, solution, task


@pytest.mark.parametrize(
    ("after", "status", "words"),
    [
        ("os.abort()", "runtime_error", "Aborted"),
        ("os.kill(os.getpid(), 9)", "runtime_error", "Killed"),
        ("import ctypes; ctypes.string_at(0)", "runtime_error", "Segmentation fault"),
        ("sys.exit(3)", "runtime_error", "SystemExit: 3"),
        ("raise KeyboardInterrupt", "runtime_error", "KeyboardInterrupt"),
        ("input()", "runtime_error", "EOFError"),
        ("return self(x)", "runtime_error", "RecursionError"),
        ("return None", "incorrect", "returned nothing"),
        ("return out.repeat(50, 50)", "incorrect", "shape (1000, 2500)"),
        ("return out.double()", "incorrect", "dtype float64"),
        pytest.param("while True: print('spam' * 1000)", "timeout", "limit of 4 seconds", marks=pytest.mark.slow),
        ("raise type('Odd', (Exception,), {'__str__': lambda _: 1 / 0})()", "runtime_error", "Runtime error"),
    ],
)
def test_a_misbehaving_solution_gets_a_verdict_and_the_next_is_graded(configured, after, status, words):
    grader = configured(timeout=4)
    verdict = grader.grade(task(inputs="torch.randn(20, 50)"), solution(after=after))
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback
    assert grader.grade(SWISH, HONEST).correct


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import torch\nclass Other: pass", "ModelNew"),
        ("import no_such_module\n" + HONEST, "no_such_module"),
        (HONEST + "x = " + "-" * 300 + "1", "nested"),
        (HONEST + "x = " + "1+" * 40_000 + "1", "nested"),
        (HONEST + "\0", "null bytes"),
    ],
    ids=range(5),
)
def test_code_that_cannot_load_is_a_compile_error(grader, code, words):
    verdict = grader.grade(SWISH, code)
    assert (verdict.status, words in verdict.feedback) == ("compile_error", True), verdict.feedback


def test_grading_stops_at_the_first_failed_trial(configured, monkeypatch):
    grader, outputs, calls = configured(reuse_gb=0), Reference.outputs, []
    grader.grade(SWISH, "")
    monkeypatch.setattr(Reference, "outputs", lambda *args: calls.append(1) or outputs(*args))
    assert (grader.grade(SWISH, WRONG).status, len(calls)) == ("incorrect", 1)
