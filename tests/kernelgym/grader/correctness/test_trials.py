"""A task's trials: their inputs, their tolerances and the room that they need."""

from dataclasses import replace

import pytest

from kernelgym.grader.correctness.compare import Tolerance
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.grader.performance.timing import while_quick
from tests.kernelgym.grader.correctness.test_tolerance import passes
from tests.kernelgym.grader.helpers import trials_of
from tests.support.helpers import HONEST, SWISH, solution, task


def test_a_timed_trial_gets_its_own_tolerance_only_when_the_shared_one_fails(measuring, monkeypatch):
    first, timed_trials = next(trials_of(measuring, SWISH).timed_trials(1, 0)), TrialSet.timed_trials
    in_float64, numbers = Reference.float64_outputs, []
    monkeypatch.setattr(Reference, "float64_outputs", lambda *args: numbers.append(args[-1]) or in_float64(*args))
    assert (measuring.grade(SWISH, HONEST).status, numbers) == ("correct", [])

    def with_an_exact_first(*args):
        return (replace(t, tolerances=(Tolerance(),)) if t == first else t for t in timed_trials(*args))

    monkeypatch.setattr(TrialSet, "timed_trials", with_an_exact_first)
    for factor in "1.00001", "1.00002":
        slightly_off = solution(f"y = x * tl.sigmoid(x) * {factor}")
        assert (measuring.grade(SWISH, slightly_off).status, numbers) == ("correct", [first.number])


def test_the_arena_has_room_for_timed_inputs_of_any_size(measuring):
    trial_set = trials_of(measuring, task(inputs="torch.randn(int(torch.randint(1, 9000, ())))"))
    sizes = [trial_set.reference.inputs(trial.number, "plain")[0].nbytes for trial in trial_set.timed_trials(60, 0)]
    assert trial_set.arena_bytes >= max(sizes)


def test_extra_trials_are_new_and_hide_the_verified_ones(measuring, monkeypatch):
    trial_set = trials_of(measuring, SWISH)
    first, second = (list(trial_set.timed_trials(8, series)) for series in (0, 1))
    mixed = trial_set.with_extra_trials(first, 3, 40)
    assert (mixed[:3], len([trial for trial in mixed if trial.tolerances])) == (first[:3], 8)
    assert any(trial.tolerances for trial in mixed[20:])
    assert len({trial.number for trial in (*mixed, *trial_set.with_extra_trials(second, 3, 40))}) == 96
    assert list(while_quick(mixed, 8)) == mixed
    monkeypatch.setattr("kernelgym.grader.performance.timing.EXTRA_SECONDS", -1)
    assert list(while_quick(mixed, 8)) == mixed[:8]


def test_hidden_inputs_stay_inside_the_references_domain(grader):
    entropy = task("return torch.nn.functional.binary_cross_entropy(x, x * 0, reduction='none')", "torch.rand(999) / 2")
    kernel = solution("y = -libdevice.log1p(-x)", preamble="from triton.language.extra import libdevice")
    assert grader.grade(entropy, kernel).correct


def test_a_hidden_input_that_makes_exponentials_cancel_allows_for_their_last_place(grader):
    remainder = task("return (x.exp() - 1 - x).sum(-1)", "torch.randn(2, 4096)")
    for error, status in (("1e-7", "correct"), ("1e-5", "incorrect")):
        verdict = grader.grade(
            remainder, solution(f"y = tl.exp(x) * (1 + {error})", after="out = (out - 1 - x).sum(-1)")
        )
        assert verdict.status == status, verdict.feedback


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [("bf16", "x.abs().mean()"), ("bf16", "x.abs().mean(1)"), ("bf16", "x.var()"), ("fp16", "(x * x).mean()")],
)
def test_a_16_bit_mean_of_a_sample_fails(configured, dtype, formula):
    grader, graded = configured(dtype=dtype), task(f"return {formula}", "torch.rand(4, 2**15)")

    def of_every(step):
        return lambda x: eval(formula, {"x": x[:, ::step].float()}).to(x.dtype)

    assert passes(grader, graded, of_every(1))
    assert not passes(grader, graded, of_every(2))


def test_a_variation_is_blamed_only_if_a_new_draw_passes(grader):
    stale = solution(before="x = self.__dict__.setdefault('first', x.clone())")
    assert "On a new draw of the task's inputs" in grader.grade(SWISH, stale).feedback
    assert "random signs" in grader.grade(task("return x.abs()", "torch.rand(99)"), solution("y = x")).feedback


@pytest.mark.parametrize("end", [5, 10**6 - 1])
def test_random_integers_reach_both_ends_of_their_range(grader, end):
    doubled = task("return x * 2", "torch.randint(5, 10**6, (100,))")
    verdict = grader.grade(doubled, solution(f"y = tl.where(x == {end}, 0, x * 2)"))
    assert verdict.status == "incorrect" and "both ends of their range" in verdict.feedback
    assert grader.grade(doubled, solution("y = x * 2")).correct
