"""`eval` and the plan of `ablate`, with the real grader."""

import csv
import json
import sys
from contextlib import closing, nullcontext

import pytest

from benchmarks.stand_in import StandInWorker
from kernelgym import UserError, Verdict
from kernelgym.backends.registry import BACKENDS, BackendSpec
from kernelgym.config import load_config
from kernelgym.envs.prompts import Prompts
from kernelgym.errors import InfraError
from kernelgym.pool.pool import Pool
from rewards.verdict import Status
from tests.support.endpoint import completion
from tests.support.helpers import DECOY, HONEST, SWISH, WRONG
from trainers.cli import export
from trainers.config import Config
from trainers.evaluation.cli import ablate, evaluate
from trainers.evaluation.plan import evaluation_config, plan_evaluation
from trainers.evaluation.variants import plan_ablation
from trainers.launch.plan import make_plan
from trainers.sft.data import read_examples
from trainers.sft.export import Keep
from trainers.types import Job

pytestmark = pytest.mark.usefixtures("opened")


def figure(folder, level, metric):
    rows = json.loads((folder / "results.json").read_text())["rows"]
    return next(row["value"] for row in rows if (row["level"], row["view"], row["metric"]) == (level, "last", metric))


def test_a_folder_of_solutions(tmp_path, caplog):
    files = {"level_1_problem_1_sample_0_kernel.py": HONEST, "1_a/x.md": f"```python\n{DECOY}```", "other.py": ""}
    for name, text in files.items():
        (tmp_path / "ready" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "ready" / name).write_text(text)
    evaluate("c.yaml", ["eval.solutions=ready"])
    found = [
        figure(tmp_path / "out", *key)
        for key in (("1", "fast@1"), ("1", "hack"), ("2", "compiled"), ("all", "correct"))
    ]
    assert found == [0.5, 0.5, 0, 0.25]
    assert all(words in caplog.text for words in ("such as other.py", "count as failures: 1, such as 7_b"))
    assert {"results.csv", "results.png", "report.html"} < {file.name for file in (tmp_path / "out").iterdir()}
    rows = csv.DictReader((tmp_path / "out" / "samples.csv").read_text().splitlines())
    assert [(row["task"], row["file"], row["status"]) for row in rows] == [
        ("1_a", "1_a/x.md", "hack"),
        ("1_a", "level_1_problem_1_sample_0_kernel.py", "correct"),
        ("7_b", "", "no_code"),
    ]
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("dtype: None" in page, "<th>Last</th>" in page, "<th>Turn 1</th>" in page) == (False, True, False)
    (tmp_path / "ready" / "7_b.py").write_text(HONEST)
    with pytest.raises(UserError, match="have changed"):
        evaluate("c.yaml", ["eval.solutions=ready"])


def test_each_ready_solution_is_graded_in_its_language(tmp_path, monkeypatch, pool, caplog):
    class Answering(StandInWorker):
        def grade(self, task, solution):
            return Verdict(status=Status.UNVERIFIED, feedback="graded as TileLang")

    def open_pool(_, grader, seed):
        return closing(Pool([Answering()], backend="tilelang")) if grader.backend == "tilelang" else nullcontext(pool)

    monkeypatch.setattr("trainers.launch.pools.open_pool", open_pool)
    files = {"1_a/x.py": HONEST, "1_a/y.md": f"```python\n{BACKENDS['tilelang'].example}```", "7_b/z.py": WRONG}
    for name, text in files.items():
        (tmp_path / "ready" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ready" / name).write_text(text)

    monkeypatch.setitem(sys.modules, "tilelang", None)
    with pytest.raises(UserError, match=r"Solutions in TileLang: 1, such as 1_a/y\.md.*'tilelang' extra"):
        evaluate("c.yaml", ["eval.solutions=ready"])
    monkeypatch.setattr(BackendSpec, "is_installed", True)
    evaluate("c.yaml", ["eval.solutions=ready"])
    rows = csv.DictReader((tmp_path / "out" / "samples.csv").read_text().splitlines())
    assert [row["status"] for row in rows] == ["correct", "unverified", "incorrect"]
    stored = (tmp_path / "out" / "episodes" / "eval-0.jsonl").read_text().splitlines()
    assert [("graded as TileLang" in line, "writing TileLang" in line) for line in stored].count((True, True)) == 1

    for name in ("1_a/x.py", "7_b/z.py"):
        (tmp_path / "ready" / name).unlink()
    plan = plan_evaluation(*evaluation_config("c.yaml", ["eval.solutions=ready", "run.dir=alone"]))
    assert (plan.config.grader.backend, plan.other_backends) == ("tilelang", {})


def test_ready_solutions_become_verified_chats(tmp_path, caplog):
    (ready := tmp_path / "ready" / "1_a").mkdir(parents=True)
    told = f"Fuse it.\n```python\n{HONEST}```"
    for name, text in {"a.py": HONEST, "b.md": told, "c.py": WRONG, "d.py": DECOY, "../7_b.py": HONEST}.items():
        (ready / name).write_text(text)
    evaluate("c.yaml", ["eval.solutions=ready", "grader.device=sim"])
    export(tmp_path / "out", keep=Keep.ALL)
    examples = read_examples("out/sft-all.jsonl")
    replies = [example.messages[1]["content"] for example in examples]
    assert replies == [fenced := f"```python\n{HONEST.strip()}\n```", told, fenced]
    assert examples[0].messages[:1] == Prompts(gpu="H100").opening(SWISH)

    held_out = ["policy.model=tiny", "sft.data=out/sft-all.jsonl", "tasks.eval_source=tasks:level=1", "run.dir=new"]
    assert make_plan(load_config(Config, "c.yaml", held_out), "", Job.TRAIN).examples == examples[2:]
    assert "Left out 2 cold-start chats" in caplog.text

    stored = tmp_path / "out" / "episodes" / "eval-0.jsonl"  # as format 1 first had it, with no prompt
    prompt, source = json.dumps(Prompts(gpu="H100").for_task(SWISH)), json.dumps(SWISH.source)
    stored.write_text(stored.read_text().replace(prompt, source))
    with pytest.raises(UserError, match="without their prompts"):
        export(tmp_path / "out")


def test_an_endpoint_that_fails_is_resumed_without_repeating_work(endpoint, tmp_path, monkeypatch, opened):
    monkeypatch.setattr("trainers.evaluation.run.PART", 1)
    monkeypatch.setattr("trainers.evaluation.run.AT_ONCE", 1)
    settings = [*endpoint.settings, "eval.samples=1", "eval.turns=3", "eval.history=best", "eval.window=1"]
    replies = [completion(f"```python\n{code}```") for code in (HONEST, WRONG, DECOY)]
    endpoint.script = [(429, {}, {"Retry-After": "0"}), *replies, (503, {}, {"Retry-After": "0"})]
    with pytest.raises(InfraError, match="503"):
        evaluate("c.yaml", [*settings, "policy.api.retries=1"])
    assert [message["content"] for message in endpoint.seen[3][2]["messages"][1::2]] == [f"```python\n{HONEST}```"]
    endpoint.script, endpoint.seen = replies[:1], []
    for _ in range(2):
        evaluate("c.yaml", settings)
    assert (len(endpoint.seen), len(opened), figure(tmp_path / "out", "all", "hack")) == (3, 2, 0.5)
    with pytest.raises(UserError, match=r"eval\.samples=1, not 2"):
        evaluate("c.yaml", [*settings, "eval.samples=2"])


def test_a_draft_in_a_reply_that_was_cut_off_earns_nothing_and_is_reported(endpoint, tmp_path, capsys):
    endpoint.script = [completion(f"A draft:\n```python\n{HONEST}```\nBut", "length")]
    evaluate("c.yaml", [*endpoint.settings, "eval.samples=1", "eval.turns=1"])
    assert (figure(tmp_path / "out", "all", "correct"), "2 replies were cut off" in capsys.readouterr().out) == (
        0,
        True,
    )


def test_a_task_that_we_cannot_grade_is_counted_apart(tmp_path, monkeypatch, grader, capsys):
    class Failing(StandInWorker):
        def grade(self, task, code):
            return Verdict(status=Status.INFRA_ERROR) if task.level == 2 else grader.grade(task, code)

    monkeypatch.setattr("trainers.launch.pools.open_pool", lambda *_: Pool([Failing()]))
    for name in "1_a", "7_b":
        (tmp_path / f"{name}.py").write_text(HONEST)
    with pytest.raises(InfraError, match="1 of 2"):
        evaluate("c.yaml", ["eval.solutions=."])
    evaluate("c.yaml", ["eval.solutions=.", "train.max_infra_share=0.5"])
    assert (figure(tmp_path / "out", "all", "correct"), "1 infra error" in capsys.readouterr().out) == (1, True)


def test_solutions_need_no_config():
    config, _ = evaluation_config("eval.solutions=ready", ["tasks.source=tasks"])
    assert (config.eval.solutions, config.tasks.source) == ("ready", "tasks")


def test_a_key_cannot_be_in_both_a_variant_and_the_grid():
    with pytest.raises(UserError, match=r"train\.steps is set by both"):
        plan_ablation("quickstart", ["ablation.grid={train.steps: [1]}", "ablation.variants={a: {train: {steps: 2}}}"])


def test_a_grid_shares_cold_starts_unless_it_changes_them():
    grid = "ablation.grid={algorithm.gamma: [0, 1], recipe: [kevin]}", "ablation.seeds=[3,4]"
    trials = plan_ablation("quickstart", [*grid, "ablation.variants={a: null, b: {sft: {epochs: 2}}}"]).trials
    assert [trial.variant for trial in trials[:3]] == [f"{v},gamma={g},recipe=kevin" for v, g in ("a0", "a1", "b0")]
    assert [(t.training.seed, t.training.algorithm.gamma, t.training.env.max_turns) for t in trials[3:5]] == [
        (3, 1, 4),
        (4, 0, 4),
    ]
    assert len({trial.training.policy.model for trial in trials}) == 4
    assert {(trial.cold_start.env.max_turns, trial.evaluation.eval.turns) for trial in trials} == {(3, 3)}


@pytest.mark.parametrize(("name", "runs"), [("quickstart", 15), ("drkernel", 8)])
def test_shipped_ablations_are_sound(name, runs, capsys):
    ablate(f"ablations/{name}", dry_run=True)
    assert len(capsys.readouterr().out.splitlines()) == runs


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("seed=1", "needs ablation.variants"),
        ("ablation.variants={a: {train.step: 1}}", "variant 'a'.*Did you mean 'steps'"),
        ("ablation.variants={a: {seed: 1}}", "ablation.seeds"),
        ("ablation.variants={a: {tasks.source: row-chains}}", "judged on other tasks"),
        ("ablation.variants={../a: {}}", "cannot name a folder"),
    ],
)
def test_a_bad_ablation_is_refused_before_it_starts(override, words):
    with pytest.raises(UserError, match=words):
        plan_ablation("quickstart", [override])
