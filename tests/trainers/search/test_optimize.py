"""`kernelgym optimize`, with the real grader."""

import json
import runpy
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import typer

import kernelgym
from kernelgym import UserError
from kernelgym.pool.pool import Pool
from tests.support import models
from tests.support.endpoint import completion
from tests.support.helpers import DECOY, HONEST, ROOT, WRONG, solution
from tests.support.models import captured
from trainers import cli
from trainers.evaluation.cli import ablate, optimize
from trainers.report import write_report
from trainers.search.tree_file import read_trees
from trainers.sft.data import read_examples

pytestmark = pytest.mark.usefixtures("opened")
TASK = "tasks/level1/1_a.py"
LAZY = solution("y = tl.sigmoid(x)", after="out = out * x")
COMMENTED = solution("y = x * tl.sigmoid(x)  # <b>one</b> pass")


def answers(*codes):
    return [completion(f"```python\n{code}```") for code in codes]


def nodes_in(folder):
    return [node for tree in read_trees(Path(folder)) for node in tree.nodes.values()]


def last_prompts(endpoint):
    return [body["messages"][-1]["content"] for _, _, body in endpoint.seen]


def test_optimize_goes_on_from_the_best_and_writes_a_module(endpoint, tmp_path, opened):
    lazy = solution("y = tl.sigmoid(x)", after="out = out * x")
    endpoint.script = [completion(f"```python\n{code}```") for code in (lazy, WRONG, HONEST, DECOY)]
    optimize("tasks/level1/1_a.py", [*endpoint.settings, "eval.samples=1", "env.max_turns=2"], rounds=2)
    assert lazy.strip() in endpoint.seen[2][2]["messages"][1]["content"]
    written = tmp_path / "_1_a_kernel.py"
    assert written.read_text().endswith(HONEST)
    assert ("estimated" in written.read_text(), "ModelNew" in runpy.run_path(str(written))) == (True, True)
    assert len(set(opened)) == 3
    with pytest.raises(UserError, match="never overwritten"):
        optimize("tasks/level1/1_a.py", endpoint.settings)


def test_optimize_says_when_nothing_beat_the_reference(endpoint, tmp_path, capsys):
    endpoint.script = [completion(solution(after="out = out + 0\nout = out * 1"))]
    with pytest.raises(typer.Exit):
        optimize("tasks/level1/1_a.py", [*endpoint.settings, "eval.samples=1", "env.max_turns=1"], rounds=1)
    assert "No kernel beat the reference. The best was 0." in capsys.readouterr().out
    assert not list(tmp_path.glob("*.py"))
    assert "1_a" in next(tmp_path.rglob("report.html")).read_text()


def test_a_search_repairs_resumes_reports_and_exports(endpoint, tmp_path):
    (start := tmp_path / "start.py").write_text(LAZY)
    endpoint.script, settings = (
        answers(WRONG, DECOY, WRONG, COMMENTED),
        [*endpoint.settings, "eval.samples=1", "run.dir=out"],
    )
    with pytest.raises(typer.Exit):
        optimize(TASK, [*settings, "search.attempts=3", "search.repairs=1"], start=start)
    with (tmp_path / "out" / "tree.jsonl").open("a") as file:
        file.write('{"version": 1, "task_ha')  # as a crash leaves it
    optimize(TASK, ["run.dir=out", "search.attempts=4"], resume=True)
    # The first idea had one repair and was given up. The second had its repair after the search was resumed.
    assert [(n.parent, n.idea, n.repair) for n in nodes_in("out")] == [
        (None, 1, 0),
        (1, 2, 0),
        (2, 2, 1),
        (1, 4, 0),
        (4, 4, 1),
    ]
    assert len(endpoint.seen) == 4 and "Incorrect" in last_prompts(endpoint)[3]
    heading, _, code = (tmp_path / "_1_a_kernel.py").read_text().partition("\n\n")
    assert code == COMMENTED and all(
        fact in heading for fact in ("h100, simulated", "float32", "[[20, 50]]", "forward only")
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert ("Best time" in page, "repair 1" in page, "<b>one</b>" in page) == (True, True, False)
    cli.export(tmp_path / "out")
    (chat,) = read_examples("out/sft-improving.jsonl")
    assert (LAZY in chat.messages[1]["content"], COMMENTED in chat.messages[3]["content"], chat.context_only) == (
        True,
        True,
        {1},
    )
    with pytest.raises(UserError, match="cannot change on --resume"):
        optimize(TASK, ["run.dir=out", "grader.tf32=true"], resume=True)


def test_no_slot_waits_for_another_and_tokens_are_a_budget(endpoint):
    others_done = threading.Event()

    def answer(body):
        if body is endpoint.seen[0][2]:
            assert others_done.wait(60)
        elif len(endpoint.seen) == 4:
            others_done.set()
        status, content, headers = completion(HONEST)
        return status, content | {"usage": {"completion_tokens": 100}}, headers

    endpoint.script = [answer]
    optimize(TASK, [*endpoint.settings, "eval.samples=2", "search.tokens=300", "run.dir=out"])
    assert (others_done.is_set(), [node.tokens for node in nodes_in("out")]) == (True, [100] * 4)


def test_time_is_a_budget_even_if_the_policy_never_answers(endpoint, tmp_path):
    (start := tmp_path / "start.py").write_text(HONEST)
    released = threading.Event()
    endpoint.script = [lambda _: released.wait(60) and completion("")]
    optimize(TASK, [*endpoint.settings, "search.seconds=0.5", "run.dir=out"], start=start)
    released.set()
    assert len(nodes_in("out")) == 1 and (tmp_path / "_1_a_kernel.py").exists()


def test_a_folder_gets_a_kernel_for_each_task_and_edits_pass_between_them(endpoint, tmp_path):
    def answer(body):
        return completion(HONEST if len(body["messages"]) > 1 else LAZY)

    endpoint.script = [answer]
    optimize("tasks", [*endpoint.settings, "eval.samples=1", "search.attempts=4", "search.memory=edits.jsonl"])
    assert sorted(file.name for file in (tmp_path / "tasks_kernels").iterdir()) == ["_1_a.py", "_7_b.py"]
    assert ["-        out = out * x" in prompt for prompt in last_prompts(endpoint)] == [False, False, False, True]
    assert len((tmp_path / "edits.jsonl").read_text().splitlines()) == 1


def test_ablate_compares_strategies_at_equal_budgets(endpoint, tmp_path):
    endpoint.script = answers(LAZY, HONEST, LAZY)
    grid = "tasks: {source: tasks/level1}\neval.samples: 1\nablation.grid: {search.strategy: [beam, bandit]}\n"
    (tmp_path / "a.yaml").write_text(grid)
    with pytest.raises(UserError, match="equal budgets"):
        ablate("a.yaml", endpoint.settings)
    ablate("a.yaml", [*endpoint.settings, "search.attempts=2"])
    results = json.loads((tmp_path / "runs" / "ablate-a" / "results.json").read_text())
    beam, bandit = results["strategy=beam"], results["strategy=bandit"]
    assert beam["eval/attempts"] == bandit["eval/attempts"] == [2]
    assert beam["eval/geomean_speedup"][0] > 1.5 > bandit["eval/geomean_speedup"][0]


def test_a_stored_search_opens(tmp_path):
    run = shutil.copytree(ROOT / "tests" / "stored" / "search-1", tmp_path / "old")
    write_report([run], tmp_path / "report.html")
    cli.export(run)
    assert (
        "repair 1" in (tmp_path / "report.html").read_text()
        and len(read_examples(str(run / "sft-improving.jsonl"))) == 1
    )


def test_a_candidate_too_long_to_show_does_not_end_the_search(endpoint, tmp_path):
    too_long = (
        400,
        {"error": {"message": "This model's maximum context length is 8192 tokens", "code": "context_length_exceeded"}},
        {},
    )
    script = iter([WRONG, HONEST])
    endpoint.script = [lambda body: too_long if len(body["messages"]) > 1 else completion(next(script))]
    optimize(TASK, [*endpoint.settings, "eval.samples=1", "search.attempts=2"])
    assert (tmp_path / "_1_a_kernel.py").read_text().endswith(HONEST)


def test_a_captured_folders_kernel_is_kept_until_a_better_one_or_a_failure(tmp_path, configured, monkeypatch):
    pool = Pool([configured(same_weights=True).worker])
    monkeypatch.setattr("trainers.launch.pools.open_pool", lambda *_: nullcontext(pool))
    captured(tmp_path / "model", "tests.support.models:gated")
    kernel = tmp_path / "model" / "kernels" / "Swish.py"
    for text in (HONEST, WRONG, LAZY):
        (tmp_path / "start.py").write_text(text)
        optimize("model", rounds=0, start=tmp_path / "start.py")
        assert kernel.read_text().endswith(HONEST) and "x in float32" in kernel.read_text()
    model, x = models.gated()
    with kernelgym.apply(model, tmp_path / "model", interpret=True) as applied:
        torch.testing.assert_close(model(x), models.gated()[0](x))
    assert applied.calls == {"Swish": 2}
    pool = Pool([configured(same_weights=True, rules=("tests.trainers.search.test_optimize:refuse",)).worker])
    with pytest.raises(typer.Exit):
        optimize("model", rounds=0)
    assert kernelgym.apply(model, tmp_path / "model").calls == {}
    with pytest.raises(UserError, match="Capture it again"):
        optimize("model", ["grader.dtype=bf16"], rounds=0)


def refuse(evidence):
    return "this grader refuses everything"
