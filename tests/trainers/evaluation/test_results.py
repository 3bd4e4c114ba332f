"""The figures of `eval`, worked by hand, and what a policy is shown of its history."""

import csv
import math
import random
from dataclasses import replace

import pytest
from rich.console import Console

from kernelgym.config import load_config
from rewards.scores import ScoreConfig
from rewards.verdict import Status, Verdict
from trainers.config import Config
from trainers.evaluation.comparison import Comparison, over_seeds
from trainers.evaluation.results import Results, write_csv
from trainers.evaluation.statistics import figures, pass_at
from trainers.rl.history import shown_history
from trainers.run.episodes import StoredEpisode, StoredTurn
from trainers.run.metrics import episode_metrics
from trainers.types import Turn


def verdict(outcome, gpu="h100"):
    """A status, or a correct turn's speedup. torch.compile is twice as fast as eager."""
    conditions = {"baseline": "both", "gpu": gpu, "device": "sim", "timing_source": "estimated", "protocol": "strict"}
    if isinstance(outcome, str):
        return Verdict(status=Status(outcome), **conditions)
    return Verdict(status=Status.CORRECT, speedup=outcome, compiled_speedup=outcome / 2, **conditions)


def episode(task, *outcomes, level=None, gpu="h100"):
    turns = [StoredTurn(observation="", reply="", stop="end", verdict=verdict(o, gpu)) for o in outcomes]
    return StoredEpisode(version=1, task=task, task_hash=task, level=level, turns=turns)


TABLE = [
    episode("a", "compile_error", 1.2, level=1),
    episode("a", 4.0, "hack", level=1),
    episode("a", "no_code", "incorrect", level=1),
    episode("a", 0.5, 2.0, level=1),
    episode("b", "timeout", "hack", level=2),
    episode("b", "incorrect", 0.9, level=2),
    episode("b", 9.0, "infra_error", level=2),  # left out, its first turn too
]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (("all", "turn1", None, "compiled"), (2 / 4 + 1 / 2) / 2),  # a timeout before it ever ran has not compiled
        (("all", "turn1", None, "correct"), (2 / 4 + 0) / 2),
        (("all", "last", None, "hack"), (1 / 4 + 1 / 2) / 2),
        (("all", "last", None, "pass@2"), (5 / 6 + 1) / 2),
        (("all", "turn1", None, "pass@4"), (1 + 0) / 2),  # b has too few samples, and still counts
        (("all", "last", "eager", "fast@1.2"), (2 / 4 + 0) / 2),  # exactly 1.2 counts
        (("all", "best", "eager", "fast@2"), (2 / 4 + 0) / 2),
        (("all", "last", "compile", "fast@1"), (1 / 4 + 0) / 2),
        (("all", "last", "eager", "geomean_speedup"), (1.2 * 2 * 0.9) ** (1 / 3)),
        (("1", "best", "eager", "fast@1"), 3 / 4),
        (("2", "turn2", "compile", "geomean_speedup"), 0.45),
        (("2", "turn1", "eager", "geomean_speedup"), None),
    ],
)
def test_figures_by_hand(key, value):
    found = {(f.level, f.view, f.baseline, f.metric): f.value for f in figures(TABLE, 0, 0)}
    assert found.get(key) == pytest.approx(value)


def test_tables_and_curves_agree_with_uneven_samples_and_episodes_that_end_early():
    uneven = [*(episode("a", "incorrect", 2.0) for _ in range(8)), *(episode(task, "no_code") for task in "bcd")]
    table = {(f.view, f.metric): f.value for f in figures(uneven, 0, 0) if f.baseline != "compile"}
    curves = episode_metrics([stored.as_episode() for stored in uneven], ScoreConfig())
    assert table["turn2", "fast@1.2"] == curves["turn2/fast@1.2"] == curves["fast@1.2"] == 1 / 4


def test_pass_at_k_is_unbiased():
    """Over all outcomes of 5 samples that each pass with 0.3, its mean is the chance that one of 2 does."""
    chances = (math.comb(5, c) * 0.3**c * 0.7 ** (5 - c) for c in range(6))
    assert sum(chance * pass_at(2, 5, c) for c, chance in enumerate(chances)) == pytest.approx(1 - 0.7**2)


def test_the_interval_allows_for_a_tasks_samples_being_alike():
    draws = random.Random(0)
    outcomes = [draws.choice([1.0, "incorrect"]) for _ in range(100)]
    episodes = [episode(str(task), outcome) for task, outcome in enumerate(outcomes) for _ in range(8)]
    (correct,) = (f for f in figures(episodes, 0, 0) if (f.view, f.metric) == ("last", "correct"))
    assert (correct.low, correct.high) == pytest.approx((correct.value - 0.098, correct.value + 0.098), abs=0.015)


@pytest.mark.parametrize(("correct", "interval"), [(0, (0, 0.2646)), (3, (0.0549, 0.5719)), (12, (0.7354, 1))])
def test_with_one_sample_a_task_the_interval_is_the_exact_binomial_one(correct, interval):
    episodes = [episode(str(task), 1.0 if task < correct else "incorrect") for task in range(12)]
    (found,) = (f for f in figures(episodes, 0, 0) if (f.view, f.metric) == ("last", "correct"))
    assert (found.low, found.high) == pytest.approx(interval, abs=1e-4)


def test_failures_are_counted_and_explained_without_tables_of_zeros():
    missing = "Runtime error at line {0}: import tilelang\nTileLang is not installed on this machine."
    words = [("incorrect", f"Incorrect. Output is off by {n}.5 [red]\x1b[2J") for n in range(3)]
    words += [("unverified", missing.format(n)) for n in range(2)]
    episodes = [episode(f"t{number}", status) for number, (status, _) in enumerate(words)]
    for each, (_, feedback) in zip(episodes, words, strict=True):
        each.turns[0].verdict = replace(each.turns[0].verdict, feedback=feedback)
    (results := Results()).add(episodes, 0, 0, tasks=5)
    text = " ".join(shown(results).split())
    assert "ended as: 3 incorrect, 2 unverified." in text
    assert r"3 incorrect: Output is off by 0.5 [red]\x1b[2J (t0)" in text
    assert "could not judge 2 samples. They count as failures: 2 unverified: TileLang is not installed" in text
    assert "Left out of the figures: nothing. Counted in them: 2 unverified turns." in text
    assert ("fast@" in text, "pass@1" in text) == (False, False)


def shown(thing):
    console = Console(width=80, record=True)
    thing.show(console)
    return console.export_text()


def test_the_table_states_its_conditions_and_our_failures():
    results = Results()
    results.add(TABLE, 0, 0, tasks=3)
    text = shown(results)
    assert all(words in text for words in ("Level 2", "torch.compile", "estimates", "strict", "1 infra error turns"))
    assert ("1 skipped tasks" in text, "Warning" in text, "…" in text) == (True, False, False)
    results.add([episode("a", 1.0, gpu="a100")], 5, 0, tasks=1)
    assert "mix verdicts that differ in gpu" in shown(results)


def test_variants_get_t_intervals_and_a_warning_if_they_were_judged_apart():
    assert over_seeds([1, 2, None, 3]) == pytest.approx((2, 2 - 4.3027 / 3**0.5, 2 + 4.3027 / 3**0.5), abs=1e-3)
    comparison, conditions = Comparison(), {"device": "sim", "protocol": "strict", "timing_source": "estimated"}
    for name, gpu in ("a", "h100"), ("b", "a100"):
        assert "Warning" not in shown(comparison)
        comparison.add(name, {"eval/hack": 0.5, "step": 0}, conditions | {"gpu": gpu})
    comparison.add("b", {}, {})
    assert comparison.results() == {"a": {"eval/hack": [0.5]}, "b": {"eval/hack": [0.5, None]}}
    assert "Warning" in shown(comparison)


def test_text_stays_text_in_csv(tmp_path):
    write_csv(tmp_path / "t.csv", ["name", "x"], [["=cmd()\x1b[2J", -1.5]])
    assert list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))[1] == ["'=cmd()\\x1b[2J", "-1.5"]


@pytest.mark.parametrize(
    ("kind", "room", "turns"),
    [("best", 9, "04"), ("window", 9, "34"), ("last", 9, "56"), ("best", 4, "0"), ("last", 0, "6")],
)
def test_the_history_that_is_shown(kind, room, turns):
    config = load_config(Config, "quickstart", [f"eval.history={kind}", "eval.window=2"])
    played = [Turn((), (), (), "end", 0, "", "", verdict("hack"), reward) for reward in (5, 0, 4, 4, 4.5, 0, 3)]
    played.append(Turn((), (), (), "end", 0, "", "", None, 0))  # a tool call of the attempt in progress
    exchanges = [[f"{n}r", f"{n}f"] for n in range(8)]
    chat = shown_history(["system", "task"], played, exchanges, lambda chat: len(chat) <= room + 2, config.eval)
    assert chat == ["system", "task", *(n + part for n in f"{turns}7" for part in "rf")]
