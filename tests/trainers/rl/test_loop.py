"""Short runs of `kernelgym train`, with the real grader."""

from statistics import fmean, median

import pytest
import torch
from transformers import AutoModelForCausalLM

from kernelgym import UserError, Verdict
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from kernelgym.pool.pool import Pool
from rewards.scores import score
from tests.support.helpers import ROOT, SWISH, task
from tests.support.killing import lines
from tests.support.training import SHARES_RUN, failing_pool, use_pool
from trainers.config import Config
from trainers.launch.plan import make_plan
from trainers.types import Job

pytestmark = SHARES_RUN


def test_rl_raises_the_reward(train):
    """Every step has the same four tasks. The policy must learn to prefer fused kernels, which start out rare."""
    settings = "train.steps=8", "train.tasks_per_step=4", "train.episodes_per_task=8", "env.max_turns=1"
    steps = train(*settings, "eval.samples=1", "train.save_every=50")[1:]
    for key, gain in ("train/reward", 0.5), ("train/fast@1.2", 0.15):
        curve = [step[key] for step in steps]
        assert fmean(curve[-3:]) > curve[0] + gain, curve


def test_it_ends_with_before_and_after_a_kernel_and_the_folder(train, tmp_path, capsys):
    train("train.steps=1", "tasks.holdout=5")  # so that some held-out tasks are ones that the cold start taught
    output, folder = capsys.readouterr().out, tmp_path / "run"
    assert all(words in output for words in ("Before RL", "eval/fast@1.2", "@triton.jit", "estimates", str(folder)))
    assert "@triton.jit" in (folder / "report.html").read_text()


def test_metrics(run):
    metrics = lines(run.folder / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert [("train/loss" in line, "eval/fast@1.2" in line) for line in metrics] == [(0, 1), (1, 0), (1, 1)]
    assert all(line["train/logprob_gap"] < 1e-4 and line["train/masked_mrs"] == 0 for line in metrics[1:])
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])
    assert all(line["train/entropy"] > 0 < line["time/step"] for line in metrics[2:])
    costs = "rollout_tokens_per_second", "update_tokens_per_second", "peak_memory_gb"
    assert all(any(line[f"time/{key}"] > 0 for line in metrics[1:]) for key in costs)


def test_stored_episodes_can_be_scored_again_and_held_out_tasks_were_never_trained_on(run):
    config = load_config(Config, run.folder / "config.yaml")
    episodes = lines(run.folder / "episodes" / "train-2.jsonl")
    assert len(episodes) == 8
    for turn in (turn for episode in episodes for turn in episode["turns"]):
        assert score(Verdict.from_dict(turn["verdict"]), config.reward) == turn["score"]
        assert (turn["policy_version"], len(turn["reply_ids"])) == (1, len(turn["logprobs"]))
    plan = make_plan(config.model_copy(update={"run": type(config.run)()}), "again", Job.TRAIN)
    evaluated = {episode["task_hash"] for episode in lines(run.folder / "episodes" / "eval-0.jsonl")}
    assert len(evaluated) == 2
    assert not evaluated & {task.hash for task in plan.train_tasks}


def test_checkpoints_load_and_differ(run):
    assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == ["step-0", "step-1", "step-2"]
    first, last = (AutoModelForCausalLM.from_pretrained(run.folder / "checkpoints" / f"step-{n}") for n in (0, 2))
    assert not torch.equal(first.lm_head.weight, last.lm_head.weight)


def test_a_loss_that_is_not_finite_is_never_saved(train, tmp_path):
    with pytest.raises(InfraError, match="not finite"):
        train("reward.scale=1e300", "train.save_every=50")
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize("recipe", sorted(path.stem for path in Config.recipes.glob("*.yaml")))
def test_every_recipe_trains(train, configured, monkeypatch, recipe):
    if recipe.startswith("cuda-agent"):
        use_pool(monkeypatch, Pool([configured(baseline="both").worker]))
    metrics = train(f"recipe={recipe}", "tasks.holdout=0")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])


def test_the_example_plug_ins_train_together(train, configured, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "examples")
    variants = load_config(Config, "my_ablation.yaml").ablation.variants
    use_pool(monkeypatch, Pool([configured(rules=variants["rule"]["grader.rules"]).worker]))
    train(*(f"{key}={value}" for own in variants.values() for key, value in own.items()), "tasks.holdout=0")
    episodes = [episode for step in (1, 2) for episode in lines(tmp_path / "run" / "episodes" / f"train-{step}.jsonl")]
    turns = [turn for episode in episodes for turn in episode["turns"]]
    assert not any("\n" in episode["turns"][1]["observation"] for episode in episodes)
    assert "no_pytorch" in {flag["rule"] for turn in turns for flag in turn["verdict"]["flags"]}
    failed = [turn for turn in turns if turn["verdict"]["status"] != "correct"]
    assert [turn["score"] for turn in failed] == pytest.approx([-0.01 * len(turn["reply_ids"]) for turn in failed])
    first = [episode["turns"][0] for episode in episodes[:4]]
    middle = median(turn["turn_return"] for turn in first)
    assert [turn["advantage"] for turn in first] == pytest.approx([turn["turn_return"] - middle for turn in first])


def test_an_adapter_with_overlap_and_a_kl_term_resumes_from_a_moved_folder(train, tmp_path):
    settings = (
        "policy.lora.rank=4",
        "train.overlap=true",
        "algorithm.kl=0.1",
        "train.learning_rate=3e-3",
        "tasks.holdout=0",
    )
    first, second = train(*settings)[1:]
    assert [(line["train/staleness"], line["train/masked_mrs"]) for line in (first, second)] == [(0, 0), (1, 0)]
    assert first["train/kl"] < 1e-9 < second["train/kl"]
    assert first["train/logprob_gap"] < 1e-4 < second["train/logprob_gap"]
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert train("tasks.holdout=0", "train.steps=3", resume=True, folder=moved)[-1]["train/kl"] > 1e-9
    assert [(moved / "checkpoints" / f"step-{n}" / "optimizer").exists() for n in (1, 2, 3)] == [False, True, True]
    AutoModelForCausalLM.from_pretrained(moved / "checkpoints" / "step-3")


def test_unusable_tasks_are_skipped_and_counted(train, tmp_path, caplog, capsys):
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "good.py").write_text(SWISH.source)
    (tasks / "bad.py").write_text(task("raise ValueError('no')").source)
    (tasks / "huge.py").write_text(task("return x.repeat(2**26, 1)").source)
    (tasks / "copy.py").write_text(task("return x + 1e-9 * x.sin()").source)
    (tasks / "long.py").write_text(SWISH.source + "# too long\n" * 99)
    metrics = train(f"tasks.source={tasks}", "tasks.holdout=0", "policy.precision=bf16")
    assert [line["train/task_error"] for line in metrics[1:]] == [0, 0]
    assert {episode["task"] for episode in lines(tmp_path / "run" / "episodes" / "train-1.jsonl")} == {"good"}
    assert (metrics[-1]["tasks/unusable"], caplog.text.count("Skipping the task 'bad'")) == (4, 1)
    assert "Skipped 4 unusable tasks of the 5" in capsys.readouterr().out


def test_too_many_grader_failures_stop_the_run(train, monkeypatch):
    use_pool(monkeypatch, failing_pool())
    with pytest.raises(InfraError, match="The disk is full"):
        train()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["algorithm.mrs.low=1", "algorithm.mrs.high=1", "policy.precision=bf16"], "algorithm.mrs.low="),
        (["policy.max_reply_tokens=1"], "No kernel was correct .(no_code|compile_error) \\d+%"),
    ],
    ids=["masked", "all-wrong"],
)
def test_empty_updates_are_skipped_and_several_stop_the_run(run, train, tmp_path, caplog, overrides, words):
    with pytest.raises(UserError, match=f"2 steps in a row.*{words}"):
        train("train.steps=9", "train.max_empty_steps=2", "tasks.holdout=0", *overrides)
    assert [line["train/skipped"] for line in lines(tmp_path / "run" / "metrics.jsonl")[1:]] == [1, 1]
    assert (caplog.text.count("its update is skipped"), (tmp_path / "run" / "report.html").exists()) == (2, True)
    first, last = run.cold_start, tmp_path / "run" / "checkpoints" / "step-2"
    assert (first / "model.safetensors").read_bytes() == (last / "model.safetensors").read_bytes()
    assert train("train.steps=3", "tasks.holdout=0", resume=True)[-1]["step"] == 3
