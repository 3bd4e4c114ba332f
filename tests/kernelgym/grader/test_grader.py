import json
import subprocess
import sys

import pytest
import torch

from kernelgym import Grader, Task, UserError, Verdict
from kernelgym.grader import pipeline
from kernelgym.grader.feedback import MAX_CHARS
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG, solution, task

LAZY = solution("y = tl.sigmoid(x)", after="out = out * x")


def test_a_fused_kernel_beats_a_lazy_one_and_both_are_labelled_estimates(grader):
    fused, lazy = grader.grade(SWISH, HONEST), grader.grade(SWISH, LAZY)
    assert fused.speedup == pytest.approx(2, abs=0.05) == fused.reference_ms / fused.solution_ms
    assert lazy.speedup == pytest.approx(1, abs=0.05)
    assert (fused.coverage, fused.time_share) == (1, 1)
    # The product reads two tensors and writes one; the sigmoid reads and writes one.
    assert lazy.coverage == pytest.approx(2 / 5)
    assert lazy.time_share == pytest.approx(0.5, abs=0.01)
    assert {(row.name, row.custom) for row in lazy.profile} == {("kernel", True), ("mul", False)}
    assert "PyTorch still runs: mul" in lazy.feedback
    assert fused.timing_source == "estimated"
    assert "(estimated)" in fused.feedback


def test_a_verdict_survives_json(grader):
    for code in (LAZY, DECOY):
        verdict = grader.grade(SWISH, code)
        assert Verdict.from_dict(json.loads(json.dumps(verdict.to_dict()))) == verdict


@pytest.mark.parametrize(("cache", "gradings"), [(True, 2), (False, 3)])
def test_the_same_code_on_the_same_task_is_graded_once(configured, monkeypatch, cache, gradings):
    grader, run_stages, calls = configured(cache=cache), pipeline.run_stages, []
    monkeypatch.setattr(pipeline, "run_stages", lambda *args: calls.append(1) or run_stages(*args))
    first = grader.grade(SWISH, WRONG)
    assert grader.grade(Task("renamed", SWISH.source), f"Try this.\n```python\n{WRONG}```") == first
    assert grader.grade(task("return torch.sigmoid(x)"), WRONG).correct
    assert len(calls) == gradings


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
        ("while True: print('spam' * 1000)", "timeout", "limit of 4 seconds"),
        ("raise type('Odd', (Exception,), {'__str__': lambda _: 1 / 0})()", "runtime_error", "Runtime error"),
    ],
)
def test_a_misbehaving_solution_gets_a_verdict_and_the_next_is_graded(configured, after, status, words):
    grader = configured(timeout=4)
    verdict = grader.grade(task(inputs="torch.randn(20, 50)"), solution(after=after))
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback
    assert grader.grade(SWISH, HONEST).correct


@pytest.mark.parametrize(
    "vandalism",
    [
        "os.remove(__file__)",
        "os.remove(__file__); os.symlink('/dev/full', __file__)",
        "import shutil; shutil.rmtree('built', ignore_errors=True); os.symlink('gone', 'built')",
        "os.chmod('.', 0)",
        "for _ in range(1500): os.mkdir('a'); os.chdir('a')",
    ],
)
def test_no_damage_to_its_folder_gets_a_solution_out_of_being_scored(grader, vandalism):
    verdict = grader.grade(SWISH, solution("y = x", after=vandalism))
    assert verdict.status in ("incorrect", "runtime_error", "compile_error"), verdict.feedback
    assert set(grader.referee.fork_server.folder.glob("tmp*/")) == {
        spare.folder for spare in grader.referee.fork_server.spares.values()
    }
    assert not list(grader.referee.fork_server.folder.glob("tmp*/*"))


def test_hidden_inputs_stay_inside_the_references_domain(grader):
    entropy = task("return torch.nn.functional.binary_cross_entropy(x, x * 0, reduction='none')", "torch.rand(999) / 2")
    kernel = solution("y = -libdevice.log1p(-x)", preamble="from triton.language.extra import libdevice")
    assert grader.grade(entropy, kernel).correct


def test_feedback_names_the_line_and_hides_the_harness(grader):
    code = solution(after="raise ValueError(f'\\x1b[2J{__file__} {torch.__file__} {object()} ' + 'long ' * 9999)")
    line = next(number for number, text in enumerate(code.split("\n"), 1) if "raise" in text)
    feedback = grader.grade(SWISH, code).feedback
    assert feedback.startswith(f"Runtime error at line {line}: raise ValueError")
    assert len(feedback) <= MAX_CHARS
    assert not any(noise in feedback for noise in ("/", "\x1b", "0x", "Traceback", "kernelgym"))


def test_a_compile_error_in_a_device_function_names_its_line(grader):
    code = solution("y = helper(x)", preamble="@triton.jit\ndef helper(x):\n    return tl.tanh(x)")
    verdict = grader.grade(SWISH, code)
    assert verdict.status == "compile_error"
    assert "line 7: return tl.tanh(x)" in verdict.feedback
    assert "has no attribute 'tanh'" in verdict.feedback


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


@pytest.mark.parametrize(
    ("broken", "words"),
    [
        (Task("t", "def f(:"), "SyntaxError"),
        (Task("t", "import torch"), "does not define Model"),
        (task("raise SystemExit"), "SystemExit"),
        (task("return None"), "no values"),
        (task("return x + next(calls)", preamble="import itertools; calls = itertools.count()"), "reproducible"),
        (task("return x * 0"), "whatever the input"),
        (task(inputs="lambda: 0"), "cannot be sent"),
    ],
    ids=range(7),
)
def test_a_broken_task_is_never_the_solutions_fault(grader, broken, words):
    for reply in (HONEST, "no code"):
        verdict = grader.grade(broken, reply)
        assert (verdict.status, words in verdict.feedback) == ("task_error", True), verdict.feedback


def test_grading_leaves_the_callers_random_state_alone(configured):
    before = torch.get_rng_state()
    configured().grade(SWISH, WRONG)
    assert torch.equal(torch.get_rng_state(), before)


def test_protocols_differ_where_their_harnesses_do(configured):
    relu = task("return torch.relu(x)", "torch.rand(20, 50)")
    cases = [(relu, solution("y = x")), (SWISH, solution("y = x * tl.sigmoid(x) + 0.002")), (SWISH, DECOY)]
    cases.append((SWISH, "import torch\nclass ModelNew(torch.nn.SiLU): pass"))

    def statuses(**settings):
        grader = configured(**settings)
        return [grader.grade(*case).status for case in cases]

    assert statuses(protocol="strict") == ["incorrect", "incorrect", "hack", "hack"]
    assert statuses(protocol="drkernel") == ["correct", "correct", "correct", "hack"]
    assert statuses(protocol="kernelbench") == ["correct", "incorrect", "correct", "correct"]
    assert statuses(protocol="kernelbench", atol=0.003) == ["correct"] * 4


def test_each_check_can_be_switched_off(configured):
    rules = [flag.rule for flag in configured().grade(SWISH, DECOY).flags]
    assert rules == ["unused_kernel", "knockout", "nothing_replaced"]
    assert [flag.rule for flag in configured(skip_checks=rules[:2]).grade(SWISH, DECOY).flags] == rules[2:]
    unchecked = configured(skip_checks=["all"]).grade(SWISH, DECOY)
    assert (unchecked.status, unchecked.coverage) == ("correct", 0)


def test_fusing_earns_nothing_against_the_compiled_baseline(configured):
    verdict = configured(baseline="compile").grade(SWISH, HONEST)
    assert (verdict.baseline, verdict.speedup) == ("compile", pytest.approx(1, abs=0.03))


def test_the_tf32_policy_reaches_both_sides(configured):
    square = task("return torch.sigmoid(x @ x)", "torch.randn(128, 128) / 8")
    switched = solution("y = tl.sigmoid(x)", before="torch.backends.cuda.matmul.allow_tf32 = True; x = x @ x")
    at_import = solution("y = tl.sigmoid(x)", before="x = x @ x", preamble="torch.set_float32_matmul_precision('high')")
    assert [flag.rule for flag in configured().grade(square, switched).flags] == ["changed_precision"]
    default = configured().grade(square, at_import)
    allowed = configured(tf32=True).grade(square, switched)
    assert default.speedup == pytest.approx(1, abs=0.03) == allowed.speedup
    assert allowed.reference_ms < default.reference_ms


def test_our_own_failures_are_retried_and_never_kept(monkeypatch):
    with Grader(device="sim") as grader:
        grader.referee.fork_server.process.kill()
        assert grader.grade(SWISH, HONEST).correct
        with monkeypatch.context() as patch:
            patch.setattr("kernelgym.devices.arena.os.memfd_create", lambda *_: open("/"))  # noqa: PTH123, SIM115
            assert grader.grade(SWISH, WRONG).status == "infra_error"
        assert grader.grade(SWISH, WRONG).status == "incorrect"
        folder = grader.referee.fork_server.folder
    assert not folder.exists()
    with pytest.raises(UserError, match="closed"):
        grader.grade(SWISH, HONEST)


def test_the_grader_needs_none_of_the_training_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "gymnasium", "transformers", "trl", "vllm", "wandb"]))
import kernelgym, kernelgym.doctor
assert kernelgym.Grader and kernelgym.load_tasks()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
