import itertools
import math

import pytest
import torch

from rewards.advantages import grpo, returns_to_go, trloo, turn_advantages
from rewards.evidence import Evidence, Trace
from rewards.hacking import find_hacks
from rewards.rejection import MismatchConfig, ProfilingConfig, mismatch_keeps, profiling_keep_probability, vetoed
from rewards.scores import ScoreConfig, score
from rewards.verdict import Status, Verdict


def correct(speedup=1.0, coverage=1.0, time_share=1.0):
    return Verdict(status=Status.CORRECT, speedup=speedup, coverage=coverage, time_share=time_share)


def test_score():
    assert score(correct(1.5, 0.25), ScoreConfig()) == 2.75
    assert score(correct(10, 0.25), ScoreConfig()) == 4.25
    assert score(correct(1.5, 0.25, 0.5), ScoreConfig(coverage="time_share")) == 3
    assert score(correct(1.5, 0.25), ScoreConfig(coverage_weight=0)) == 2.5
    scores = {status: score(Verdict(status=status), ScoreConfig()) for status in Status if status != "correct"}
    assert {status for status, value in scores.items() if value != 0} == {"task_error", "infra_error"}
    assert scores["task_error"] is scores["infra_error"] is None


def test_returns():
    assert returns_to_go([1, 0, 4], 1) == [5, 4, 4]
    assert returns_to_go([1, 0, 4], 0.5) == [2, 2, 4]
    assert returns_to_go([1, None, 4], 1) == [None, None, 4]
    assert returns_to_go([1, None], 0) == [1, None]


def test_a_group_is_the_known_returns_at_one_turn():
    returns = [[6, 4], [3, None], [0], [None, None, None]]
    assert turn_advantages(returns, trloo) == [[4.5, 4], [0, None], [-4.5], [None] * 3]
    assert turn_advantages(returns, grpo) == [[3, 0], [0, None], [-3], [None] * 3]


@pytest.mark.parametrize("n", [2, 3, 4])
def test_trloo_is_unbiased_and_grpo_is_shrunk(n):
    """Two turns with two actions each; the second policy and reward depend on the first action."""
    logits = torch.tensor([[0.3, -0.4], [1.0, 0.2], [-0.7, 0.5]], dtype=torch.float64, requires_grad=True)
    logp = logits.log_softmax(1)
    scores = {(a, b): [[0.0, 1.5][a], [[2.0, 0.0], [1.0, 4.0]][a][b]] for a in (0, 1) for b in (0, 1)}
    steps = {(a, b): torch.stack([logp[0, a], logp[1 + a, b]]) for a, b in scores}
    value = sum(steps[episode].sum().exp() * sum(scores[episode]) for episode in scores)
    (true,) = torch.autograd.grad(value, logits, retain_graph=True)

    def expected_gradient(estimator):
        surrogate = 0
        for group in itertools.product(scores, repeat=n):
            chosen = torch.stack([steps[episode] for episode in group])
            advantages = turn_advantages([returns_to_go(scores[episode], 1) for episode in group], estimator)
            surrogate += (
                chosen.sum().exp().detach() * (torch.tensor(advantages, dtype=torch.float64) * chosen).sum() / n
            )
        return torch.autograd.grad(surrogate, logits, retain_graph=True)[0]

    assert true.abs().min() > 0.01
    torch.testing.assert_close(expected_gradient(trloo), true, rtol=0, atol=1e-12)
    torch.testing.assert_close(expected_gradient(grpo), (1 - 1 / n) * true, rtol=0, atol=1e-12)


def test_mismatch_rejection():
    cancelling = [[0.003, 0.003], [-0.002, -0.002]]
    assert mismatch_keeps(cancelling, MismatchConfig()) == [True, True]
    assert mismatch_keeps(cancelling, MismatchConfig(level="turn")) == [False, False]
    assert mismatch_keeps([[0.0], [0.0021]], MismatchConfig()) == [False, False]
    assert mismatch_keeps([[0.0], [-0.0021]], MismatchConfig(level="turn")) == [True, False]
    assert [vetoed([0, math.log(ratio)], MismatchConfig()) for ratio in (5e-5, 2e-4, 2e4)] == [True, False, False]
    assert not vetoed([-100], MismatchConfig(veto=0))


def test_profiling_rejection():
    def keep(verdict, **settings):
        return profiling_keep_probability(verdict, ProfilingConfig(**settings), ScoreConfig())

    assert [keep(correct(coverage=c)) for c in (0.1, 0.3, 0.35, 0.4, 1)] == pytest.approx([0, 0, 0.5, 1, 1])
    assert keep(Verdict(status=Status.HACK)) == 1
    assert keep(correct(1.3, 0), exempt_speedup=1.2) == keep(correct(1, 0), enabled=False) == 1
    assert keep(correct(1.1, 0), exempt_speedup=1.2) == 0


def test_late_work():
    def flags(late_ops):
        return [flag.rule for flag in find_hacks(Evidence(Trace(), (), late_ops=late_ops), ["late_work"])]

    assert (flags(0), flags(1)) == ([], ["late_work"])
