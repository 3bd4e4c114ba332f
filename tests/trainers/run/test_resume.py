"""Runs that are stopped, killed or from an earlier release, and then resumed."""

import json
import os
import resource
import shutil
import signal
from contextlib import closing
from itertools import product

import pytest

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from tests.support.helpers import ROOT, kernelgym
from tests.support.killing import kill_when, lines, timeless
from tests.support.training import COLD_START, SHARES_RUN, SHORT, assert_same, use_pool
from trainers import cli
from trainers.config import Config
from trainers.inference.in_process import InProcessEngine
from trainers.learner.learner import Learner
from trainers.learner.ranks import RanksLostError
from trainers.rl.rollout import Rollout
from trainers.run.folder import RunFolder

pytestmark = SHARES_RUN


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
        (Rollout, "for_evaluation", 2, sigterm, 2),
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
    assert_same(tmp_path / "run", run.folder)


@pytest.mark.parametrize("room", [2**19, 5 * 2**18], ids=["weights", "optimiser"])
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
    assert_same(tmp_path / "run", run.folder)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
    assert (tmp_path / "run" / "superseded" / "1" / "train-2.jsonl").exists()


def test_lost_ranks_start_again_from_the_last_checkpoint_a_bounded_number_of_times(run, train, tmp_path, monkeypatch):
    def lose(*_):
        raise RanksLostError("rank 1 was lost")

    fail_at(monkeypatch, Learner, "update", 2, lose)
    train()
    assert_same(tmp_path / "run", run.folder)
    assert (tmp_path / "run" / "superseded" / "1" / "train-2.jsonl").exists()
    monkeypatch.setattr(Learner, "update", lose)
    with pytest.raises(InfraError, match=r"rank 1 was lost\nNo restart is left"):
        train("train.max_restarts=1", "tasks.holdout=0", folder=tmp_path / "doomed")
    assert len(list(tmp_path.glob("doomed/superseded/*/train-1.jsonl"))) == 1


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
        shutil.copytree(run.folder / "checkpoints" / name, old / "checkpoints" / name, ignore=new_files)
    before = lines(old / "metrics.jsonl")
    few = "train.steps=2", "train.tasks_per_step=1", "env.max_turns=1", "eval.samples=1", "policy.max_reply_tokens=2"
    cli.train(str(old / "config.yaml"), [f"run.dir={old}", *few], resume=True)
    *kept, new = lines(old / "metrics.jsonl")
    assert (kept, new["step"], "starts anew" in capsys.readouterr().out) == (before, 2, True)


def test_a_run_with_its_optimiser_from_an_earlier_release_resumes(tmp_path, pool, monkeypatch, capsys):
    """Commit af83c38 made this run, and was stopped after step 1. `expected.jsonl` is how it went on from there."""
    use_pool(monkeypatch, pool)
    old = shutil.copytree(ROOT / "tests" / "stored" / "run-af83c38", tmp_path / "old")
    cli.train(str(old / "config.yaml"), resume=True)
    output = capsys.readouterr().out
    assert ("after step 1" in output, "starts anew" in output, (old / "report.html").exists()) == (True, False, True)
    for ours, theirs in zip(lines(old / "metrics.jsonl"), timeless(lines(old / "expected.jsonl")), strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert json.loads((old / "checkpoints" / "step-3" / "progress.json").read_text())["feed"]["position"] == 3


@pytest.mark.slow
def test_a_killed_run_equals_one_left_alone(run, tmp_path):
    """This is the real command, on Ray and with W&B. It is killed after its first step, halfway through a line."""
    arguments = "train", "quickstart", *COLD_START, *SHORT, f"run.dir={tmp_path}", "run.wandb_project=test"
    assert kill_when((tmp_path / "checkpoints" / "step-1").exists, arguments) == []
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2, "train/lo')
    result = kernelgym(*arguments, "--resume", "pool.kind=local")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "after step 1" in result.stdout
    assert_same(tmp_path, run.folder)
    (cold_start,) = tmp_path.glob("wandb/offline-run-*/*-sft.wandb")
    assert all(key in cold_start.read_bytes() for key in (b"sft/loss", b"time/tokens_per_second", b"peak_memory_gb"))
    attempts = [file.name for file in tmp_path.glob("wandb/offline-run-*/*.wandb") if file != cold_start]
    assert (len(attempts), len(set(attempts))) == (2, 1)


FILES = ["model.safetensors", "config.json", "optimizer/torch/__0_0.distcp", "optimizer/torch/.metadata"]


@pytest.mark.parametrize(
    ("name", "kept"), [*product(FILES, [0, 0.5, None]), ("chat_template.jinja", 0), ("chat_template.jinja", 0.5)]
)
def test_a_damaged_checkpoint_is_named_with_the_older_one_and_nothing_changes(tmp_path, name, kept):
    run = shutil.copytree(ROOT / "tests" / "stored" / "run-af83c38", tmp_path / "run")
    file = run / "checkpoints" / "step-1" / name
    file.unlink() if kept is None else os.truncate(file, int(file.stat().st_size * kept))
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    with pytest.raises(UserError, match=f"step-1/{name} is damaged.*step-0 is whole.*move step-1 out"):
        cli.train(str(run / "config.yaml"), resume=True)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before
