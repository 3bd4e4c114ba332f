"""Short runs of the real commands. `make quickstart` is the run that is long enough to learn."""

import json
import os
import resource
import shutil
import signal
from contextlib import closing

import pytest
import torch
import typer
from transformers import AutoModelForCausalLM

from kernelgym import UserError, Verdict
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from kernelgym.pool.pool import Pool
from rewards.scores import score
from rewards.verdict import Status
from tests.support.helpers import ROOT, SWISH, kernelgym, task
from tests.support.killing import kill_when, lines, timeless
from trainers import cli
from trainers.config import Config
from trainers.evaluation.cli import ablate, evaluate
from trainers.job import Job
from trainers.learner.learner import Learner
from trainers.plan import make_plan
from trainers.policies.in_process import InProcessEngine
from trainers.rl import RlLoop
from trainers.run_folder import RunFolder

SHORT = ["train.steps=2", "train.tasks_per_step=2", "train.episodes_per_task=4", "env.max_turns=2"]
SHORT += ["tasks.holdout=2", "eval.samples=2", "train.save_every=1"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It is killed after its first step, and resumed. Other tests hold it against runs that were left alone."""
    folder = tmp_path_factory.mktemp("run")
    arguments = "train", "quickstart", "sft.demonstrations=4000", *SHORT, f"run.dir={folder}", "run.wandb_project=test"
    assert kill_when((folder / "checkpoints" / "step-1").exists, arguments) == []
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2, "train/lo')
    result = kernelgym(*arguments, "--resume", "pool.kind=local")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "after step 1" in result.stdout
    return folder, result.stdout


def test_it_ends_with_before_and_after_a_kernel_and_the_folder(run):
    folder, output = run
    assert all(words in output for words in ("Before RL", "eval/fast@1.2", "@triton.jit", "estimates", str(folder)))
    assert "@triton.jit" in (folder / "report.html").read_text()
    (cold_start,) = folder.glob("wandb/offline-run-*/*-sft.wandb")
    assert all(key in cold_start.read_bytes() for key in (b"sft/loss", b"time/tokens_per_second", b"peak_memory_gb"))
    attempts = [file.name for file in folder.glob("wandb/offline-run-*/*.wandb") if file != cold_start]
    assert (len(attempts), len(set(attempts))) == (2, 1)


def test_metrics(run):
    metrics = lines(run[0] / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert [("train/loss" in line, "eval/fast@1.2" in line) for line in metrics] == [(0, 1), (1, 0), (1, 1)]
    assert all(line["train/logprob_gap"] < 1e-4 and line["train/masked_mrs"] == 0 for line in metrics[1:])
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])
    assert all(line["train/entropy"] > 0 < line["time/step"] for line in metrics[2:])
    costs = "rollout_tokens_per_second", "update_tokens_per_second", "peak_memory_gb"
    assert all(any(line[f"time/{key}"] > 0 for line in metrics[1:]) for key in costs)


def test_stored_episodes_can_be_scored_again_and_held_out_tasks_were_never_trained_on(run):
    config = load_config(Config, run[0] / "config.yaml")
    episodes = lines(run[0] / "episodes" / "train-2.jsonl")
    assert len(episodes) == 8
    for turn in (turn for episode in episodes for turn in episode["turns"]):
        assert score(Verdict.from_dict(turn["verdict"]), config.reward) == turn["score"]
        assert (turn["policy_version"], len(turn["reply_ids"])) == (1, len(turn["logprobs"]))
    plan = make_plan(config.model_copy(update={"run": type(config.run)()}), "again", Job.TRAIN)
    evaluated = {episode["task_hash"] for episode in lines(run[0] / "episodes" / "eval-0.jsonl")}
    assert len(evaluated) == 2
    assert not evaluated & {task.hash for task in plan.train_tasks}


def test_checkpoints_load_and_differ(run):
    assert sorted(path.name for path in (run[0] / "checkpoints").iterdir()) == ["step-0", "step-1", "step-2"]
    first, last = (AutoModelForCausalLM.from_pretrained(run[0] / "checkpoints" / f"step-{n}") for n in (0, 2))
    assert not torch.equal(first.lm_head.weight, last.lm_head.weight)


@pytest.fixture
def train(run, tmp_path, pool, monkeypatch):
    """From the cold start, in this process and on a local pool."""
    monkeypatch.setattr("trainers.pools.open_pool", lambda *_: pool)
    monkeypatch.setattr(pool, "close", lambda: None)
    for module in "cli", "pools":
        monkeypatch.setattr(f"trainers.{module}.exit_on_sigterm", lambda: None)
    start = [f"policy.model={run[0] / 'checkpoints' / 'step-0'}", "sft.data=null"]

    def train(*overrides, resume=False, folder=tmp_path / "run"):
        cli.train("quickstart", [*SHORT, *start, f"run.dir={folder}", *overrides], resume)
        return lines(folder / "metrics.jsonl")

    return train


def assert_same(folder, other):
    assert timeless(lines(folder / "metrics.jsonl")) == timeless(lines(other / "metrics.jsonl"))
    for pattern in "episodes/*", "checkpoints/step-2/*.safetensors":
        ours, theirs = ({file.name: file.read_bytes() for file in one.glob(pattern)} for one in (folder, other))
        assert ours == theirs != {}


def test_the_killed_run_equals_one_left_alone(run, train, tmp_path):
    train()
    assert_same(tmp_path / "run", run[0])


def fail_at(monkeypatch, owner, method, call, fault):
    original, calls = getattr(owner, method), iter(range(1, 10**6))

    def faulty(*args, **kwargs):
        if next(calls) == call:
            fault()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, faulty)


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def dead_server():
    raise InfraError("The server did not answer.")


@pytest.mark.parametrize(
    ("owner", "method", "call", "fault", "saved"),
    [
        (Learner, "update", 1, sigterm, 1),
        (InProcessEngine, "generate", 5, sigterm, 1),
        (RlLoop, "_evaluate", 2, sigterm, 2),
        (InProcessEngine, "generate", 6, dead_server, 1),
    ],
    ids=["sigterm-in-update", "sigterm-in-rollout", "sigterm-in-evaluation", "dead-server"],
)
def test_a_run_that_is_stopped_saves_and_resumes(run, train, tmp_path, monkeypatch, owner, method, call, fault, saved):
    fail_at(monkeypatch, owner, method, call, fault)
    with pytest.raises((SystemExit, InfraError), match=r"143|did not answer"):
        train("train.save_every=50")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [f"step-{saved}"]
    train(resume=True)
    assert_same(tmp_path / "run", run[0])


@pytest.mark.parametrize("room", [2**20, 5 * 2**19], ids=["weights", "optimiser"])
def test_a_full_disk_leaves_the_last_checkpoint_intact(run, train, tmp_path, monkeypatch, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fail_at(monkeypatch, Learner, "save", 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
    try:
        with pytest.raises(InfraError, match=r"Cannot write .*step-2"):
            train("train.keep_checkpoints=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-1"]
    train(resume=True)
    assert_same(tmp_path / "run", run[0])
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
    assert (tmp_path / "run" / "superseded" / "1" / "train-2.jsonl").exists()


def test_a_loss_that_is_not_finite_is_never_saved(train, tmp_path):
    with pytest.raises(InfraError, match="not finite"):
        train("reward.scale=1e300", "train.save_every=50")
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize("recipe", sorted(path.stem for path in Config.recipes.glob("*.yaml")))
def test_every_recipe_trains(train, configured, monkeypatch, recipe):
    if recipe == "cuda-agent":
        monkeypatch.setattr("trainers.pools.open_pool", lambda *_: Unclosed([configured(baseline="both").referee]))
    metrics = train(f"recipe={recipe}", "tasks.holdout=0")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])


class Unclosed(Pool):
    def close(self):
        pass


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


def test_every_checkpoint_of_a_run_is_evaluated(run, train, tmp_path, capsys, caplog):
    moved = shutil.copytree(run[0], tmp_path / "moved")
    evaluate(str(moved / "config.yaml"), ["eval.compile=false", "run.wandb_project=null"])
    metrics = lines(moved / "eval" / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    hashes = [{e["task_hash"] for e in lines(one / "episodes" / "eval-2.jsonl")} for one in (moved, moved / "eval")]
    assert hashes[0] == hashes[1]
    assert "By checkpoint" in capsys.readouterr().out
    assert "trained" not in caplog.text
    others = [f"policy.model={moved}", "seed=7", "env.prompt=default", f"run.dir={tmp_path}/e"]
    evaluate(str(moved / "config.yaml"), others, dry_run=True)
    assert "may have trained on these tasks" in caplog.text
    assert "trained with env.prompt=short" in caplog.text


def test_an_ablation_outlasts_a_failure_skips_what_is_done_and_judges_strictly(run, train, tmp_path, capsys):
    variants = {"broken": {"reward.scale": 1e300}, "lax": {"grader": {"protocol": "kernelbench"}, "env.max_turns": 1}}
    start = f"policy.model={run[0] / 'checkpoints' / 'step-0'}", "sft.data=null", "eval.compile=false"
    settings = [*SHORT, *start, f"ablation.variants={json.dumps(variants)}", f"run.dir={tmp_path}", "train.steps=1"]
    for _ in range(2):
        with pytest.raises(typer.Exit):
            ablate("quickstart", settings)
    output = capsys.readouterr().out
    assert (output.count("finished already"), output.count("seed-0 failed: The loss")) == (1, 2)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["broken"]["eval/turn2/hack"] == [None] != results["lax"]["eval/turn2/hack"]
    judged = load_config(Config, tmp_path / "runs" / "lax" / "seed-0" / "eval" / "config.yaml")
    assert (judged.grader.protocol, (tmp_path / "results.png").exists()) == ("strict", True)
    with pytest.raises(UserError, match=r"variant 'broken'.*train\.steps=1"):
        ablate("quickstart", [*settings, "train.steps=2"])


def test_resume_refuses_another_run_and_a_folder_in_use(run, train, tmp_path):
    train("train.steps=1", resume=True)  # there is nothing to resume, so it starts
    with pytest.raises(UserError, match="seed=0, which cannot change"):
        train("seed=1", resume=True)
    with pytest.raises(UserError, match="another command"):
        cli.collect("quickstart", [f"run.dir={tmp_path / 'run'}", "policy.api.url=http://127.0.0.1:1"], resume=True)
    held = RunFolder(load_config(Config, tmp_path / "run" / "config.yaml"), resumed=True)
    with closing(held), pytest.raises(UserError, match="Another process"):
        train(resume=True)


def test_a_run_of_the_first_release_resumes(run, train, tmp_path, capsys):
    """It stored no optimiser and no progress."""
    old = shutil.copytree(ROOT / "tests" / "stored" / "run-1", tmp_path / "old")
    for name in "step-0", "step-1":
        new_files = shutil.ignore_patterns("optimizer", "progress.json")
        shutil.copytree(run[0] / "checkpoints" / name, old / "checkpoints" / name, ignore=new_files)
    before = lines(old / "metrics.jsonl")
    few = "train.steps=2", "train.tasks_per_step=1", "env.max_turns=1", "eval.samples=1", "policy.max_reply_tokens=2"
    cli.train(str(old / "config.yaml"), [f"run.dir={old}", *few], resume=True)
    *kept, new = lines(old / "metrics.jsonl")
    assert (kept, new["step"], "starts anew" in capsys.readouterr().out) == (before, 2, True)


def test_unusable_tasks_are_skipped_and_counted(train, tmp_path, caplog, capsys):
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "good.py").write_text(SWISH.source)
    (tasks / "bad.py").write_text(task("raise ValueError('no')").source)
    (tasks / "huge.py").write_text(task("return x.repeat(2**26, 1)").source)
    (tasks / "long.py").write_text(SWISH.source + "# too long\n" * 99)
    metrics = train(f"tasks.source={tasks}", "tasks.holdout=0", "policy.precision=bf16")
    assert [line["train/task_error"] for line in metrics[1:]] == [0, 0]
    assert {episode["task"] for episode in lines(tmp_path / "run" / "episodes" / "train-1.jsonl")} == {"good"}
    assert (metrics[-1]["tasks/unusable"], caplog.text.count("Skipping the task 'bad'")) == (3, 1)
    assert "Skipped 3 unusable tasks of the 4" in capsys.readouterr().out


class Failing:
    def grade(self, *_):
        return Verdict(status=Status.INFRA_ERROR, feedback="The disk is full.")


def test_too_many_grader_failures_stop_the_run(train, monkeypatch):
    monkeypatch.setattr("trainers.pools.open_pool", lambda *_: Unclosed([Failing()]))
    with pytest.raises(InfraError, match="The disk is full"):
        train()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["algorithm.mrs.low=1", "algorithm.mrs.high=1", "policy.precision=bf16"], "algorithm.mrs.low="),
        (["policy.max_reply_tokens=1"], "No kernel was correct .no_code 100%"),
    ],
    ids=["masked", "all-wrong"],
)
def test_empty_updates_are_skipped_and_several_stop_the_run(run, train, tmp_path, caplog, overrides, words):
    with pytest.raises(UserError, match=f"2 steps in a row.*{words}"):
        train("train.steps=9", "train.max_empty_steps=2", "tasks.holdout=0", *overrides)
    assert [line["train/skipped"] for line in lines(tmp_path / "run" / "metrics.jsonl")[1:]] == [1, 1]
    assert (caplog.text.count("its update is skipped"), (tmp_path / "run" / "report.html").exists()) == (2, True)
    first, last = run[0] / "checkpoints" / "step-0", tmp_path / "run" / "checkpoints" / "step-2"
    assert (first / "model.safetensors").read_bytes() == (last / "model.safetensors").read_bytes()
    assert train("train.steps=3", "tasks.holdout=0", resume=True)[-1]["step"] == 3


@pytest.mark.parametrize("fault", ["graders", "tasks", "vllm"])
def test_what_rl_needs_is_tried_before_the_cold_start(train, tmp_path, monkeypatch, fault):
    chat = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "bad.py").write_text(task("raise ValueError('no such op')").source)
    if fault == "graders":
        monkeypatch.setattr("trainers.pools.open_pool", lambda *_: Unclosed([Failing()]))
    overrides, words = {
        "graders": ([], "known good kernel infra_error.*The disk is full"),
        "tasks": ([f"tasks.source={tmp_path / 'bad.py'}", "tasks.holdout=0"], "No training task.*no such op"),
        "vllm": (["policy.engine=vllm", "policy.vllm.python=/bin/false"], "exited while starting"),
    }[fault]
    with pytest.raises((InfraError, UserError), match=words):
        train(f"sft.data={tmp_path / 'chats.jsonl'}", *overrides)
    study = [*SHORT, "ablation.variants={a: {}}", f"sft.data={tmp_path / 'chats.jsonl'}", f"run.dir={tmp_path}/study"]
    if fault != "tasks":
        with pytest.raises(typer.Exit):
            ablate("quickstart", [*study, *overrides])
    assert not list(tmp_path.rglob("sft-metrics.jsonl"))
