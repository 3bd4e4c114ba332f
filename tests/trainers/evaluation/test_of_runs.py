"""`eval` and `ablate` on a trained policy."""

import json
import shutil

import pytest
import typer

from kernelgym import UserError
from kernelgym.config import load_config
from tests.support.killing import lines
from tests.support.training import SHARES_RUN, SHORT
from trainers.config import Config
from trainers.evaluation.cli import ablate, evaluate

pytestmark = SHARES_RUN


def test_every_checkpoint_of_a_run_is_evaluated(run, train, tmp_path, capsys, caplog):
    moved = shutil.copytree(run.folder, tmp_path / "moved")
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
    start = f"policy.model={run.cold_start}", "sft.data=null", "eval.compile=false"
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
