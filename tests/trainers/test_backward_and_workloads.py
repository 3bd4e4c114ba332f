"""Backward passes and workloads in the commands that have a policy."""

import csv
import gzip
import json
import random
import re
from base64 import b64decode
from dataclasses import replace

import pytest

from benchmarks.gpu_check import backward
from benchmarks.gpu_check.training import stored_verdicts
from kernelgym import Task, UserError, load_tasks
from kernelgym.config import GraderConfig, load_config
from kernelgym.pool.pool import Pool
from kernelgym.tasks.synth.chains import STEPS, Chain
from rewards.verdict import Passes, Status, Verdict, WorkloadResult
from tests.support.endpoint import completion
from tests.support.helpers import kernelgym
from tests.support.killing import lines
from tests.support.training import use_pool
from tests.trainers.report.test_report import HOSTILE, episode, turn, write_run
from trainers.cli import export
from trainers.config import Config
from trainers.evaluation.cli import evaluate, optimize
from trainers.evaluation.results import describe
from trainers.evaluation.variants import plan_ablation
from trainers.launch.preflight import _check_example
from trainers.report import write_report
from trainers.run.folder import dump_config
from trainers.run.resume import holds_same_run, resumed_config
from trainers.sft.demonstrations import Style, write_reply

SETTINGS = {"backward": True, "shapes": {"rows": [128, 200]}, "hidden_workloads": 1}
OVERRIDES = ["grader.device=sim", "grader.backward=true", "grader.shapes.rows=[128,200]", "grader.hidden_workloads=1"]


@pytest.fixture(scope="module")
def both(configured):
    return Pool([configured(**SETTINGS).worker])


@pytest.fixture
def folder(both, tmp_path, monkeypatch):
    use_pool(monkeypatch, both)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "add.py").write_text(backward.TASK.source)
    return tmp_path


@pytest.mark.slow
def test_the_tiny_policy_trains_with_both(tmp_path):
    result = kernelgym("train", "quickstart", *backward.TRAINING, "grader.hidden_workloads=1", f"run.dir={tmp_path}")
    assert result.returncode == 0, result.stdout + result.stderr
    steps = [line for line in lines(tmp_path / "metrics.jsonl") if line["step"]]
    assert [line["step"] for line in steps] == [1, 2] and any(line.get("train/grad_norm") for line in steps)
    verdicts = stored_verdicts(tmp_path)
    assert len(verdicts) == 12 and all(verdict.backward and len(verdict.workloads) == 3 for verdict in verdicts)
    correct = [verdict for verdict in verdicts if verdict.correct]
    assert correct
    for verdict in correct:
        assert verdict.checked_shapes == tuple(((rows, 60),) for rows in (32, 5, 77))
        assert verdict.solution_passes.backward_ms > 0 and sum(result.hidden for result in verdict.workloads) == 1
    for stored in lines(tmp_path / "episodes" / "train-1.jsonl"):
        assert re.search(r"Backward too\. rows=32,\d+\.\n", stored["turns"][0]["observation"])


@pytest.mark.slow
def test_each_operators_demonstrated_gradient_is_right(configured):
    grader = configured(backward=True)
    for chain in (Chain((step, STEPS[-1])) for step in STEPS):
        verdict = grader.grade(Task("", chain.task_source()), write_reply(chain, Style.FUSED, random.Random(0), True))
        assert verdict.correct, (chain.name, verdict.feedback)
    assert len(load_tasks("sized-chains")) == len(load_tasks("chains"))


@pytest.mark.slow
def test_eval_states_both_and_its_chats_keep_the_prompt(folder, capsys):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Speed it up."}]
    (folder / "t.jsonl").write_text(json.dumps({"name": "add", "code": backward.TASK.source, "prompt": chat}))
    (ready := folder / "ready" / "add").mkdir(parents=True)
    (ready / "a.py").write_text(backward.HONEST)
    (ready / "b.py").write_text(backward.ONE_SIZE)
    settings = ["tasks.source=t.jsonl", "run.dir=out", "eval.compile=false", *OVERRIDES]
    evaluate("eval.solutions=ready", settings)
    assert "Passes: forward+backward. Shapes: rows=128,200. Hidden workloads: 1." in capsys.readouterr().out
    right, wrong = csv.DictReader((folder / "out" / "samples.csv").read_text().splitlines())
    assert (right["status"], right["workloads"], float(right["backward_ms"]) > 0) == ("correct", "2", True)
    assert (wrong["worst_workload"], "the output is wrong" in wrong["error"]) == ("rows=200", True)
    with pytest.raises(UserError, match=r"grader\.shapes="):
        evaluate("eval.solutions=ready", [*settings, "grader.shapes.rows=[128]"])
    export(folder / "out", min_speedup=0)
    (exported,) = lines(next((folder / "out").glob("sft-*.jsonl")))
    assert "autograd.Function" in exported["messages"][1]["content"] and "200" not in exported["messages"][1]["content"]


@pytest.mark.slow
def test_optimize_asks_once_and_says_what_its_speedup_is_of(folder, endpoint):
    endpoint.script = [completion(f"```python\n{backward.HONEST}```")]
    optimize("add.py", [*endpoint.settings, *OVERRIDES, "eval.samples=1", "eval.turns=1", "env.prompt=short"], rounds=2)
    heading = (folder / "add_kernel.py").read_text().partition("\n\n")[0]
    assert "Passes: forward and backward" in heading and "over 2 workloads" in heading
    asked = " ".join(message["content"] for message in endpoint.seen[-1][2]["messages"] if message["role"] == "user")
    assert (asked.count("Backward too. rows=128."), "is graded" in asked) == (1, False)


@pytest.mark.slow
def test_the_check_before_a_cold_start_passes_under_both(both):
    _check_example(GraderConfig(**SETTINGS), both)


def test_results_from_before_these_conditions_compare_as_forward_ones():
    old = {"device": "sim", "gpu": "h100", "protocol": "strict", "timing_source": "estimated"}
    new = old | {"passes": "forward", "mode": "eval", "shapes": None, "hidden_workloads": None}
    assert describe(old) == describe(new) != describe(new | {"mode": "training"})


def test_the_report_shows_workloads_and_passes_as_text(tmp_path):
    hostile = HOSTILE.replace("\ud800", "")
    right = WorkloadResult(axes={hostile: 1}, status=Status.CORRECT, speedup=2.0, id=hostile)
    results = right, replace(right, status=Status.INCORRECT, hidden=True, feedback=hostile), replace(right, status=None)
    passes = dict.fromkeys(("solution_passes", "reference_passes"), Passes(0.25, 0.5, 3 * 2**20))
    new = episode("a", turn(2.0, backward=True, workloads=results, **passes))
    runs = [
        write_run(tmp_path / "new", [new], grader={"shapes": {hostile: [1, 2]}, "backward": True}),
        write_run(tmp_path / "old", [episode("a", turn(2.0))], grader={}),
    ]
    write_report(runs, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    details = gzip.decompress(b64decode(re.search(r"H4sI[\w+/=]+", page)[0])).decode()
    assert all(words in details for words in ("(hidden)", "not graded", "Backward ms (estimated)", "0.5000", "3.00"))
    assert all(f"differ in {name}" in page for name in ("passes", "shapes")) and "differ in mode" not in page
    assert "<img" not in page + details and "&lt;img" in details
    assert Verdict.from_dict(new["turns"][0]["verdict"]).workloads == results


@pytest.mark.parametrize(("before", "after"), [("{}", "{n: [1]}"), ("{n: [1]}", "{}"), ("{n: [1]}", "{n: [2]}")])
def test_a_change_of_shapes_is_seen_on_resume(tmp_path, caplog, before, after):
    def config(shapes):
        return load_config(Config, "quickstart", [f"run.dir={tmp_path}", f"grader.shapes={shapes}"])

    (tmp_path / "config.yaml").write_text(dump_config(config(before)))
    assert holds_same_run(config(before))
    with pytest.raises(UserError, match=r"grader\.shapes="):
        holds_same_run(config(after))
    assert resumed_config(config(after), "quickstart", "", [f"grader.shapes={after}"]).grader == config(after).grader
    assert "From here on the run has grader.shapes=" in caplog.text


def test_an_ablation_varies_shapes_in_training_and_judges_all_alike():
    def planned(setting):
        return plan_ablation("quickstart", ["grader.shapes.rows=[9]", setting]).trials

    trials = planned("ablation.grid={grader.shapes.rows: [[4], [4, 8]]}")
    trials += planned("ablation.variants={none: {grader.shapes: {}}, more: {grader: {shapes: {columns: 3}}}}")
    shapes = [{"rows": (4,)}, {"rows": (4, 8)}, {}, {"rows": (9,), "columns": (3,)}]
    assert [trial.training.grader.shapes for trial in trials] == shapes
    assert [trial.cold_start.grader.shapes for trial in trials] == shapes  # the demonstrations' prompts state them
    assert all(trial.evaluation.grader.shapes == {"rows": (9,)} for trial in trials)
