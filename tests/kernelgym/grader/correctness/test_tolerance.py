"""Tolerances in narrow types, and on extreme inputs."""

import pytest
import torch

from kernelgym import Task, load_tasks
from kernelgym.grader.correctness.compare import agree
from tests.kernelgym.grader.helpers import trials_of
from tests.support.helpers import ROOT, solution, task

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def passes(grader, graded, answer):
    """Whether `answer`, a function of the task's inputs, gets through every trial."""
    trial_set = trials_of(grader, graded)
    for trial in trial_set.trials:
        inputs = trial_set.reference.inputs(trial.number, trial.variation)
        if not agree([answer(*inputs)], trial_set.reference.outputs(inputs, trial.number), trial.tolerances):
            return False
    return True


@pytest.mark.parametrize(("dtype", "error"), [("bf16", 0.1), ("fp16", 0.015)])
@pytest.mark.parametrize("formula", ["x * x * x", "x.exp() * x", "(x @ x.T).softmax(1) @ x", "x.var(1)"])
def test_a_16_bit_task_takes_an_exact_answer_and_refuses_a_scaled_one(configured, dtype, error, formula):
    grader, graded = configured(dtype=dtype), task(f"return {formula}", "torch.randn(64, 32) / 2")
    error *= 2 if formula == "x.var(1)" else 1  # its elements are all near their root mean square

    def scaled(factor):
        return lambda x: (eval(formula, {"x": x.double()}) * factor).to(x.dtype)

    assert passes(grader, graded, scaled(1))
    assert not passes(grader, graded, scaled(1 + error))


def test_the_tail_of_16_bit_rounding_excuses_no_element_that_is_far_off(configured):
    attention = task("return (x[0] @ x[1].T / 8).softmax(1) @ x[2]", "torch.randn(3, 256, 64)")
    plain = trials_of(configured(dtype="bf16"), attention).trials[0]
    assert [limit.outliers > 0 for limit in plain.tolerances[0].limits] == [False, True]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_an_int8_output_of_a_16_bit_task_may_be_tipped_but_not_truncated(configured, dtype):
    grader = configured(dtype=dtype)
    graded = task("return (x / (x.abs().amax(1, True) / 127)).round().clamp(-127, 127).char()", "torch.randn(16, 640)")

    def quantised(rounding):
        return lambda x: rounding(x.float() * 127 / x.abs().amax(1, True)).char()

    assert passes(grader, graded, quantised(torch.round))
    assert not passes(grader, graded, quantised(torch.trunc))


def test_packed_float4_reaches_the_solution(grader):
    packed = task("return x.view(torch.uint8) & 15", "torch.randint(256, (999,)).byte().view(torch.float4_e2m1fn_x2)")
    verdict = grader.grade(packed, solution("y = x & 15", "x, out = x.view(torch.uint8), out.view(torch.uint8)"))
    assert verdict.correct, verdict.feedback


def test_a_16_bit_task_may_quantise_its_input(configured):
    rounding = task("return (x * 4).round() * x.sign()", "torch.randn(4000) * 2")
    assert passes(configured(dtype="bf16"), rounding, lambda x: (x * 4).round().abs())


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("narrow", [E4M3, E5M2])
def test_a_float8_output_may_be_tipped_but_not_truncated(configured, narrow, dtype):
    grader = configured(dtype=dtype)
    graded = task(f"return (x / 0.3).clamp(-448, 448).to({narrow})", "torch.randn(20000)")

    def quantised(factor):
        return lambda x: (x.float() * (factor / 0.3)).clamp(-448, 448).to(narrow)

    assert passes(grader, graded, quantised(1.0001))
    assert not passes(grader, graded, quantised(1 - torch.finfo(narrow).eps / 3))  # at most one step off


@pytest.mark.parametrize("dtype", [None, "fp16"])
def test_a_float8_input_is_varied_and_never_cast(configured, dtype):
    grader = configured(dtype=dtype)
    graded = task(f"assert x.dtype == {E4M3}\nreturn x.float().relu()", f"torch.rand(999).to({E4M3})")
    assert passes(grader, graded, lambda x: x.float().relu())
    assert not passes(grader, graded, lambda x: x.float())


WEIGHTED = """
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1000).to(torch.float8_e4m3fn), requires_grad=False)
        self.register_buffer("keep", torch.rand(1000) > 0.5)

    def forward"""


@pytest.mark.parametrize(("gain", "status"), [("self.gain.to(x.dtype)", "correct"), ("1", "incorrect")])
def test_float8_and_bool_weights_reach_the_solution(configured, gain, status):
    source = task("return x * self.gain.to(x.dtype) * self.keep > 0.5", "torch.randn(1000)").source
    before = f"assert self.gain.dtype == {E4M3}\nx = x * {gain} * self.keep\nout = torch.empty_like(self.keep)"
    graded, code = (text.replace("\n    def forward", WEIGHTED) for text in (source, solution("y = x > 0.5", before)))
    verdict = configured(dtype="fp16").grade(Task("weighted", graded), code)
    assert verdict.status == status, verdict.feedback


@pytest.mark.parametrize("formula", ["x.square().mean()", "x @ x.T", "(x[:64] @ x[64:].T).tanh()"])
def test_float16_behind_a_clamp_is_caught(grader, formula):
    graded = task(f"return {formula}", "torch.randn(128, 256) * 2")
    assert passes(grader, graded, lambda x: eval(formula, {"x": x.double()}).float())
    assert not passes(grader, graded, lambda x: eval(formula, {"x": x.clamp(-65504, 65504).half().float()}))


def test_one_overflow_on_extreme_inputs_is_still_wrong(grader):
    def overflowing(x):
        return torch.where((x == x.max()) & (x > 65504), torch.inf, x * 2)

    assert not passes(grader, task("return x * 2"), overflowing)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "part"), [("bf16", 0), ("fp16", 1)])
def test_builtin_tasks_are_solved_in_16_bits(configured, dtype, part):
    grader = configured(dtype=dtype)
    for builtin in list(load_tasks("builtin"))[part::2]:
        verdict = grader.grade(builtin, (ROOT / "tests" / "solutions" / f"{builtin.name}.py").read_text())
        assert verdict.correct, (builtin.name, verdict.feedback)
