"""From verdicts to training rows, worked by hand."""

import asyncio
import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from kernelgym import Task, UserError
from kernelgym.config import load_config
from rewards.plugins import ScoreError
from rewards.scores import ScoreConfig, check_score, score
from rewards.verdict import Status, Verdict
from tests.support.helpers import HONEST, SWISH
from trainers.config import Config
from trainers.rl.advantages import assign_credit, has_signal
from trainers.rl.batch import sample_batch
from trainers.rl.diagnosis import diagnose_masks
from trainers.rl.rollout import Rollout
from trainers.rl.rows import apply_masks
from trainers.rl.task_filter import TaskFilter
from trainers.rl.task_sampler import TaskSampler
from trainers.run.checkpoints import TaskSamplerState
from trainers.run.metrics import episode_metrics, mask_metrics
from trainers.types import Episode, StopReason, Turn


def settings(*overrides):
    return load_config(Config, "quickstart", overrides)


def verdict(outcome):
    """A status, or a correct turn's speedup, its coverage, and perhaps its speedup over torch.compile."""
    if isinstance(outcome, str):
        return Verdict(status=Status(outcome))
    speedup, coverage, compiled = (*outcome, None)[:3]
    return Verdict(
        status=Status.CORRECT, speedup=speedup, coverage=coverage, time_share=coverage, compiled_speedup=compiled
    )


def episode(*outcomes, task=SWISH):
    return Episode(task, 0, tuple(Turn([1], [2], [-1.0], StopReason.END, 0, "", "", verdict(o)) for o in outcomes))


THREE = [["incorrect", (2, 1)], [(1, 0.5), "hack"], [(4, 1), (3, 0.5)]]
EXAMPLES = {
    # Returns 4, 2.5, 9.5 and 4, 0, 4.5, each less the mean of the other two.
    "drkernel": (THREE, [[0, 4], [2.5, 0], [5, 4.5]], [[-2, 1.75], [-4.25, -4.25], [6.25, 2.5]]),
    # Halved, and the failure after a success leaves the second turn's group.
    "drkernel-release": (THREE, [[0, 2], [1.25, 0], [2.5, 2.25]], [[-1, -0.25], [-2.125, None], [3.125, 0.25]]),
    # Returns 3, 2, 8 with the mean 13/3, and 3, 0, 4 with the mean 7/3.
    "grpo": (THREE, [[0, 3], [2, 0], [4, 4]], [[-4 / 3, 2 / 3], [-7 / 3, -7 / 3], [11 / 3, 5 / 3]]),
    # Returns 2, 5, 1 and 0 form one group, with the mean 2 and the variance 14/3.
    "kevin": (
        [["incorrect", (4.7, 1)], [(0.7, 1), "hack"]],
        [[0, 5], [1, 0]],
        [[0, 3 / math.sqrt(14 / 3)], [-1 / math.sqrt(14 / 3), -2 / math.sqrt(14 / 3)]],
    ),
    # The mean is 0.25 and the standard deviation 0.5.
    "autotriton": ([[(9, 1)], ["hack"], ["incorrect"], ["no_code"]], [[1], [0], [0], [0]], [[1.5], *[[-0.5]] * 3]),
    # The mean is 1.25. Exactly 5% faster is not over 5%.
    "cuda-agent": (
        [["unverified"], [(1.05, 1, 2)], [(2, 1, 1.05)], [(2, 1, 1.1)]],
        [[-1], [1], [2], [3]],
        [[-2.25], [-0.25], [0.75], [1.75]],
    ),
    # Half pass, so speed counts, by 0, 0.025 and 0.1. The mean is 0.67083 and the standard deviation 0.62938.
    "kernelzero": (
        [[(1, 1)], [(2, 1)], [(5, 1)], ["incorrect"], ["compile_error"], ["hack"]],
        [[1.2], [1.225], [1.3], [0.2], [0.1], [0]],
        [[0.84077], [0.88049], [0.99965], [-0.74809], [-0.90697], [-1.06586]],
    ),
}
EXAMPLES["cuda-agent-tools"] = EXAMPLES["cuda-agent"]


@pytest.mark.parametrize("recipe", sorted(path.stem for path in Config.recipes.glob("*.yaml")))
def test_each_recipe_matches_its_worked_example(recipe):
    outcomes, scores, advantages = EXAMPLES[recipe]
    config = settings(f"recipe={recipe}")
    group = assign_credit([episode(*turns) for turns in outcomes], config.reward, config.algorithm)
    assert [[credit.score for credit in e.credits] for e in group] == [pytest.approx(turns) for turns in scores]
    assert [[c.advantage for c in e.credits] for e in group] == [pytest.approx(turns, abs=1e-4) for turns in advantages]


def test_kernelzero_ignores_speed_until_enough_pass():
    config = settings("recipe=kernelzero")
    group = [episode(outcome) for outcome in ((1, 1), (5, 1), "no_code", "no_code", "no_code")]
    assert [e.credits[0].score for e in assign_credit(group, config.reward, config.algorithm)[:2]] == [1.2, 1.2]
    group[-1] = episode("infra_error")  # which is no failure of the policy's
    assert assign_credit(group, config.reward, config.algorithm)[1].credits[0].score == pytest.approx(1.3)


def test_noise_does_not_become_a_large_advantage():
    config = settings("recipe=kevin")
    group = assign_credit([episode((1, 1)), episode((1.000001, 1))], config.reward, config.algorithm)
    assert 0 < group[1].credits[0].advantage < 1e-4


def test_only_the_last_recipe_counts_and_overrides_go_over_it():
    config = load_config(Config, "kevin", ["algorithm.gamma=0.9", "recipe=drkernel"])
    assert (config.algorithm.gamma, config.algorithm.group, config.reward.score) == (0.9, "turn", "drkernel")
    with pytest.raises(UserError, match="Did you mean 'kevin'"):
        settings("recipe=kevn")


def test_both_baselines_reach_the_verdict(configured):
    eager, compiled, both = (configured(baseline=name).grade(SWISH, HONEST) for name in ("eager", "compile", "both"))
    assert (both.speedup, both.compiled_speedup, eager.compiled_speedup) == (eager.speedup, compiled.speedup, None)
    assert both.speedup > both.compiled_speedup
    with pytest.raises(ScoreError, match=r"grader\.baseline=both"):
        check_score(ScoreConfig(score="cuda_agent"), "eager")


def test_a_users_own_score(tmp_path, monkeypatch):
    (tmp_path / "my_scores.py").write_text("def root(v): return (v.speedup or 0) ** 0.5\ndef lazy(v): return v.speedup")
    monkeypatch.chdir(tmp_path)
    own = ScoreConfig(score="my_scores:root")
    assert [score(verdict(outcome), own) for outcome in ((9, 1), "hack", "infra_error")] == [3, 0, None]
    for name, words in (
        ("my_scores:lazy", "gave None for 'hack'"),
        ("my_scores:gone", "gone"),
        ("gone:f", "gone"),
        ("math:sqrt", "raised TypeError"),
    ):
        with pytest.raises(ScoreError, match=words):
            score(verdict("hack"), ScoreConfig(score=name))


def masked(config, outcomes, gaps, version=0):
    group = assign_credit([episode(*turns) for turns in outcomes], config.reward, config.algorithm)
    draws = random.Random(0)
    return [apply_masks(e, [[-1 + g] for g in gap], version, config, draws) for e, gap in zip(group, gaps, strict=True)]


def test_masked_turns_stay_in_baselines_and_our_failures_do_not():
    outcomes = [
        ["incorrect", (2, 1)],  # scores 0, 4
        [(1, 0), "hack"],  # 2, 0: lazy, so PRS masks it
        [(3, 1), (3, 1)],  # 5, 5: off-policy, so MRS masks it
        [(3, 1), "infra_error"],
    ]
    batch = masked(settings(), outcomes, [[0, 0], [0, 0], [-0.1, -20], [0, 0]])
    # First-turn returns are 4, 2 and 10, and second-turn ones 4, 0 and 5.
    assert [[(credit.advantage, credit.mask) for credit in one.episode.credits] for one in batch] == [
        [(pytest.approx(4 - 6), None), (pytest.approx(4 - 2.5), None)],
        [(pytest.approx(2 - 7), "prs"), (pytest.approx(0 - 4.5), None)],
        [(pytest.approx(10 - 3), "mrs"), (pytest.approx(5 - 2), "veto")],
        [(None, "unscored"), (None, "unscored")],
    ]
    assert [row.advantage for one in batch for row in one.rows] == pytest.approx([-2, 1.5, -4.5])
    metrics = mask_metrics(batch, 0, settings().algorithm.tis)
    shares = [metrics[f"masked_{mask}"] for mask in ("prs", "mrs", "veto", "unscored")]
    assert (shares, metrics["logprob_gap"]) == ([1 / 8, 1 / 8, 1 / 8, 2 / 8], pytest.approx(20.1 / 8))


@pytest.mark.parametrize(
    ("overrides", "version"), [(["algorithm.mrs.enabled=false", "algorithm.tis.enabled=true"], 0), ([], 1)]
)
def test_importance_weights_when_asked_for_or_when_samples_are_stale(overrides, version):
    gaps = [[math.log(0.5)], [math.log(3)], [-20]]
    batch = masked(settings(*overrides), [[(1, 1)], [(3, 1)], ["hack"]], gaps, version)
    assert [weight for one in batch for row in one.rows for weight in row.weights] == pytest.approx([0.5, 2])
    assert batch[2].episode.credits[0].mask == "veto"


def test_a_mostly_masked_batch_gets_advice_that_works():
    outcomes, gaps = [[(1 + n, 1)] for n in range(10)], [[0.01 * (n - 4.2)] for n in range(10)]
    advice = diagnose_masks(masked(settings(), outcomes, gaps), settings())
    assert "Masks removed 100% of the turns (mrs 100%)" in advice
    widened = settings(
        *[word.rstrip(".") for word in advice.split() if word.startswith(("algorithm.mrs.low", "algorithm.mrs.high"))]
    )
    batch = masked(widened, outcomes, gaps)
    assert (diagnose_masks(batch, widened), sum(one.episode.credits[0].mask is None for one in batch)) == (None, 9)
    assert "algorithm.prs.threshold" in diagnose_masks(masked(settings(), [[(1, 0)]], [[0]]), settings())


def test_metrics_by_hand():
    episodes = [episode((1.2, 1), "hack"), episode("incorrect", (1.1, 0.5)), episode("infra_error"), episode()]
    metrics = episode_metrics([*episodes[:3], replace(episodes[3], out_of_context=True)], ScoreConfig())
    expected = {"correct": 0.5, "hack": 0.5, "fast@1": 0.5, "fast@1.2": 0, "turn1/fast@1.2": 0.5, "best/fast@1": 1}
    expected |= {"coverage": 0.5, "reward": (3.2 + 2.6) / 4, "infra_error": 1 / 5, "out_of_context": 1 / 4}
    expected |= {"turn1/reward": 1.6, "turn2/reward": 1.3, "stop_end": 1, "stop_length": 0}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)


def test_what_counts_as_signal():
    def signals(*outcomes):
        configs = settings(), settings("recipe=drkernel-release")
        group = [episode(*turns) for turns in outcomes]
        return [has_signal(assign_credit(group, c.reward, c.algorithm), c.algorithm) for c in configs]

    assert signals(*[[(1.1, 0.7), (1.1, 0.7)]] * 7) == [False, False]
    assert signals(["hack", (1, 1)], [(1, 1), (1, 1)]) == [True, False]
    assert signals(["hack", "hack"], ["hack", (1, 1)]) == [True, True]
    assert signals(["infra_error"], []) == [False, False]


TASKS = [Task(name, name) for name in ("hard", "fair", "easy")]


class ScriptedRollout(Rollout):
    async def run(self, tasks, samples, *_):
        passes = {"hard": 0, "fair": samples // 2, "easy": samples}
        return [
            episode((1, 1) if n < passes[task.name] else "hack", task=task) for task in tasks for n in range(samples)
        ]


def sampler_and_rollout(curriculum=False, state=None):
    state = state or TaskSamplerState(tried=[task.hash for task in TASKS])
    sampler = TaskSampler(TASKS, TaskFilter(None), settings(f"tasks.curriculum={curriculum}"), state)
    return sampler, ScriptedRollout(None, None, None, max_turns=1)


@pytest.mark.parametrize(("rounds", "kept"), [(0, 3), (1, None), (30, 3)])
def test_groups_with_no_signal_are_replaced_within_the_bound(rounds, kept):
    config = settings("train.tasks_per_step=3", "train.episodes_per_task=2", f"algorithm.replace_rounds={rounds}")
    batch = asyncio.run(sample_batch(1, 0, *sampler_and_rollout(), config))
    groups = Counter(one.group for one in batch.episodes + batch.dropped)
    assert (set(groups.values()), len(groups)) == ({2}, batch.task_sampler.position)
    if kept is None:  # three tasks, and then two in place of those that had none
        assert (batch.task_sampler.position, batch.metrics["train/groups"] < 3) == (5, True)
    else:
        assert batch.metrics["train/groups"] == kept
    assert {one.task.name for one in batch.episodes} == ({"fair"} if rounds else {"hard", "fair", "easy"})
    assert {credit.mask for one in batch.dropped for credit in one.credits} == ({"no_signal"} if rounds else set())
    assert batch.metrics["train/no_signal"] == sum(
        e.task.name != "fair" for e in batch.episodes + batch.dropped
    ) / 2 / len(groups)


def test_the_curriculum_prefers_tasks_near_half_and_resumes():
    task_sampler, *rest = sampler_and_rollout(curriculum=True)
    asyncio.run(sample_batch(1, 0, task_sampler, *rest, settings("train.tasks_per_step=3")))
    resumed = sampler_and_rollout(True, TaskSamplerState.model_validate_json(task_sampler.state().model_dump_json()))[0]
    taken = asyncio.run(task_sampler.take(240))
    assert asyncio.run(resumed.take(240)) == taken
    counts = Counter(task.name for task in taken)
    assert 180 < counts["fair"] < 220
    assert min(counts["hard"], counts["easy"]) > 5
