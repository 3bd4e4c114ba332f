import gzip
import json
import re
import shutil
import subprocess
import sys
from base64 import b64decode

import pytest
import typer
import yaml
from matplotlib.figure import Figure
from matplotlib.image import imread
from typer.testing import CliRunner

from kernelgym.errors import UserError
from rewards.verdict import Flag, ProfileRow, Status, Verdict
from tests.support.helpers import ROOT
from trainers.report import browser, plots, save_figure, tables, write_report
from trainers.report.cli import report
from trainers.report.study import load_study

HOSTILE = '</script><img src="x" onerror="window.hacked=1"><!-- \x1b[31m \ud800 "prompt_ids": [1]'


def turn(speedup=None, status="correct", block=64, mask=None, comment="", **fields):
    graded = {"device": "sim", "gpu": "h100", "protocol": "strict", "timing_source": "estimated"} | fields
    verdict = Verdict(status=Status(status), speedup=speedup, feedback=f"It was {status}.", **graded).to_dict()
    verdict["feedback"] += comment
    reply = f"```python\nimport triton\n@triton.jit\ndef kernel():\n    BLOCK = {block}  # {comment}\n```"
    stored = {"prompt_ids": [1, 2], "reply_ids": [], "logprobs": [], "stop": "end", "observation": "Go", "reply": reply}
    return stored | {"verdict": verdict, "score": 7.0, "turn_return": 8.0, "advantage": -9.0, "mask": mask}


def episode(task, *turns):
    return {"version": 1, "task": task, "task_hash": "0", "group": 0, "turns": turns}


def write_run(folder, episodes=(), steps=(1,), kind="train", value=0.5, **config):
    (folder / "episodes").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    lines = ({"step": step, f"{kind}/reward": value, f"{kind}/fast@1.2": value} for step in steps)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    for step in steps:
        (folder / "episodes" / f"{kind}-{step}.jsonl").write_text("".join(json.dumps(e) + "\n" for e in episodes))
    return folder


def write_ablation(folder, evaluated_under="strict"):
    for variant, protocol, final in (("full", "strict", "strict"), ("loose", "kernelbench", evaluated_under)):
        for seed, value in enumerate((0.2, 0.6)):
            run = folder / "runs" / variant / f"seed-{seed}"
            write_run(run, [episode("a", turn(9.0, protocol=protocol))], value=value)
            write_run(run / "eval", [episode("a", turn(2.0, protocol=final))], (0,), "eval")
    (folder / "ablation.yaml").touch()
    results = {"full": {"eval/fast@1.2": [0.4, 0.5, 0.6]}, "loose": {"eval/fast@1.2": [0.3, None, None]}}
    (folder / "results.json").write_text(json.dumps(results))
    return folder


def run_command(*arguments):
    (app := typer.Typer()).command()(report)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


PAIR = [episode("a", turn(1.2), turn(status="incorrect")), episode("a", turn(status="hack"), turn(4.0))]


def test_a_stored_run_opens(tmp_path):
    write_report([ROOT / "tests" / "stored" / "run-1"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Learning curves" in page and "Statuses over time" in page and 'role="alert"' not in page


@pytest.mark.parametrize("source", ["measured", "estimated"])
def test_a_profile_is_labelled_by_its_own_source(tmp_path, source):
    fields = {"timing_source": "measured", "profile_source": source, "profile": (ProfileRow("k", True, 1, 0.5),)}
    write_report([write_run(tmp_path / "run", [episode("a", turn(2.0, **fields))])], tmp_path / "report.html")
    packed = re.search(r'id="details"[^>]*>([^<]*)', (tmp_path / "report.html").read_text())[1]
    assert (b"ms (estimated)" in gzip.decompress(b64decode(packed))) == (source == "estimated")


def test_a_run_with_nothing_yet_gets_a_page_and_a_figure(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 0")
    run_command(tmp_path)
    assert "no metrics or episodes yet" in (tmp_path / "report.html").read_text()
    save_figure(tmp_path, tmp_path / "figure.png")
    assert imread(tmp_path / "figure.png").shape[1] == 1800


def test_half_written_lines_are_skipped_and_named(tmp_path):
    run = write_run(tmp_path, PAIR)
    for name in ("metrics.jsonl", "episodes/train-1.jsonl", "results.json"):
        with (run / name).open("a") as file:
            file.write('{"turns": [{"prompt_ids": [1, 2')
    study = load_study([run])
    assert study.runs[0].batches[0].episodes == 2 and study.runs[0].curve("train/reward") == {1: 0.5}
    assert sum("half-written" in note for note in study.left_out) == 3


def test_the_fast_curve_counts_correct_episodes_and_leaves_out_our_errors(tmp_path):
    study = load_study([write_run(tmp_path, [*PAIR, episode("a", turn(status="infra_error"))])])
    (batch,) = study.finals[tmp_path.name]
    speedups = {view: [speedup for speedup, _ in pairs] for view, pairs in batch.speedups.items()}
    assert speedups == {"turn1": [1.2, -1], "last": [-1, 4.0], "best": [1.2, 4.0]}
    plots.fast_curves(axes := Figure().add_subplot(), {view: (0, [s]) for view, s in batch.speedups.items()}, True)
    assert [(line.get_ydata()[0], line.get_ydata()[150]) for line in axes.lines[:3]] == [(0.5, 0), (0.5, 0.5), (1, 0.5)]
    assert "estimated" in axes.get_xlabel()


def test_a_long_run_is_thinned_and_keeps_its_rare_outcomes(tmp_path, monkeypatch):
    monkeypatch.setattr(browser, "BROWSED_EPISODES", 6)
    run = write_run(tmp_path, [episode("a", turn(2.0))] * 20 + [episode("b", turn(status="hack"))], range(1, 10))
    study = load_study([run], read_gb=3.5 * (run / "episodes" / "train-1.jsonl").stat().st_size / 1e9)
    assert [batch.step for batch in study.runs[0].batches] == [1, 5, 9]
    assert len(study.runs[0].curve("train/reward")) == 9 and "3 of 9 train files" in study.left_out[0]
    assert [entry.sample.episode.task for entry in browser.browsed(study)] == ["a", "b"] * 3


def test_a_recipe_scores_again_from_the_defaults(tmp_path):
    study = load_study([write_run(tmp_path, PAIR, reward={"scale": 10})], ["recipe=kevin", "algorithm.std_floor=null"])
    credits = [view.credit for entry in browser.browsed(study) for view in entry.turns()]  # the faster episode first
    assert [credit.score for credit in credits] == pytest.approx([0, 4.3, 1.5, 0])
    assert [credit.turn_return for credit in credits] == pytest.approx([1.72, 4.3, 1.5, 0])
    assert [credit.advantage for credit in credits] == pytest.approx([-0.16, 2.42, -0.38, -1.88])
    assert study.runs[0].curve("train/reward") == {1: pytest.approx(1.45)}


def test_other_keys_change_the_runs_own_scoring(tmp_path):
    study = load_study([write_run(tmp_path, PAIR, reward={"scale": 10})], ["reward.score=autotriton"])
    assert study.runs[0].curve("train/reward") == {1: 5}


def test_a_stored_score_function_is_imported_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "strangers_score.py").write_text("def score(verdict): return 3")
    run = write_run(tmp_path / "run", PAIR, kind="eval", reward={"score": "strangers_score:score"})
    assert {view.credit.score for entry in browser.browsed(load_study([run])) for view in entry.turns()} == {None}
    with pytest.raises(UserError, match="imports only if you add"):
        load_study([run], ["algorithm.gamma=0.5"])
    assert "strangers_score" not in sys.modules
    assert load_study([run], ["reward.score=strangers_score:score"]).runs[0].curve("eval/reward") == {1: 3}


def test_an_ablation_compares_its_evaluations_and_its_training_apart(tmp_path):
    training = "The training runs differ in protocol: strict (full) against kernelbench (loose)."
    assert load_study([write_ablation(tmp_path / "a")]).warnings == [training]
    evaluations = "The evaluations differ in protocol: strict (full) against drkernel (loose)."
    assert load_study([write_ablation(tmp_path / "b", "drkernel")]).warnings == [evaluations, training]


def test_an_ablation_has_intervals_and_mean_curves(tmp_path):
    study = load_study([write_ablation(tmp_path)])
    table = tables.variant_table(study, headlines=True)
    assert table["full"]["Fast@1.2 (est.)"] == tables.Cell("50.0%", "± 24.8%")  # 4.303 * 0.1 / sqrt(3)
    assert table["loose"] == {"Seeds": tables.Cell("1 of 3"), "Fast@1.2 (est.)": tables.Cell("30.0%")}
    assert [batch.speedups["last"] for batch in study.finals["full"]] == [[(2.0, 1)], [(2.0, 1)]]
    plots.learning_curve(axes := Figure().add_subplot(), study, "train/reward")
    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx([0.4, 0.4])
    save_figure(tmp_path, tmp_path / "figure.png")
    assert imread(tmp_path / "figure.png").shape[1] == 2500


def test_an_evaluation_shows_its_latest_rows(tmp_path):
    row = {"level": "all", "view": "last", "baseline": "compile", "metric": "fast@1.2", "low": 0.1, "high": 0.4}
    rows = [row | {"step": step, "value": value, "tasks": 7} for step, value in ((0, 0.125), (4, 0.375))]
    results = {"version": 1, "conditions": {"device": "sim"}, "rows": rows, "errors": {"infra_error": 2}}
    (write_run(tmp_path, PAIR, (4,), "eval") / "results.json").write_text(json.dumps(results))
    write_report([tmp_path], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "37.5% <small>10.0% to 40.0%" in page and "12.5%" not in page and "figures: 2 infra error" in page
    assert "Fast@1.2 over torch.compile (est.)" in page and "@triton.jit" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "There is no folder missing"),
        (["."], "is no run"),
        (["recipe=kevin"], "at least one run"),
        (["run", "seed=1"], "takes only recipe=NAME"),
        (["run", "recipe=kevn"], "Did you mean 'kevin'"),
        (["run", "reward.scal=1"], "Did you mean 'scale'"),
        (["run", "--out", "run"], "Cannot write run"),
        (["later"], "later release"),
    ],
)
def test_bad_input_is_explained(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", steps=())
    write_run(tmp_path / "later", [PAIR[0] | {"version": 3}])
    with pytest.raises(UserError, match=message):
        run_command(*arguments)


def test_the_command_loads_nothing_slow():
    code = "import sys; sys.modules.update(matplotlib=None, scipy=None, torch=None); import trainers.report.cli"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@pytest.fixture
def tab():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic", "--disable-gpu"]
        yield playwright.chromium.launch(executable_path=chromium, args=offline).new_page()


def test_the_page_in_chromium(tab, tmp_path):
    hack = turn(status="hack", flags=(Flag("knockout", "it is skipped"),), comment=HOSTILE)
    fixed = turn(2.0, block=128, mask="prs", profile=(ProfileRow("<b>fused</b>", True, 1, 0.5),))
    sim = write_run(tmp_path / "$sim<b>$", [episode("<b>cheat", hack, fixed), episode("plain", turn(1.0))])
    cuda = write_run(tmp_path / "cuda", [episode("gpu", turn(1.5, device="cuda", timing_source="measured"))])
    result = run_command(sim, cuda, "reward.score=kevin", "--out", out := tmp_path / "both.html")
    assert "differ in timing source" in result.stderr
    requests, errors = [], []
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("console", lambda message: errors.append(message.text))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(out.as_uri())
    tab.wait_for_selector(".turn")
    assert "differ in device: sim ($sim<b>$) against cuda (cuda)" in tab.inner_text(".warning")
    assert "Scored again with reward.score=kevin" in tab.inner_text("#rescored")
    assert "$sim<b>$" in tab.text_content("#learning svg")

    tab.locator("#list button").first.click()
    tab.keyboard.press("ArrowDown")
    assert tab.inner_text("#episode h3") == "plain"
    for name, value, task in (
        ("task", "gpu", "gpu"),
        ("statuses", "hack", "<b>cheat"),
        ("flags", "knockout", "<b>cheat"),
    ):
        tab.select_option(f"[name={name}]", value)
        assert tab.locator("#list button:visible").count() == 1 and tab.inner_text("#episode h3") == task
        tab.select_option(f"[name={name}]", "")

    first, second = tab.locator(".turn").all()
    for part in (".code", ".feedback"):
        assert re.search(r'</script><img .*<!-- .*"prompt_ids": \[1\]', first.locator(part).inner_text())
    assert first.locator(".code .nd").inner_text() == "@triton.jit" and "\x1b" not in first.text_content()
    assert "BLOCK = 128" in second.locator(".diff .gi").inner_text()
    second.get_by_text("Profile", exact=True).click()
    shown = ("2.00x (estimated)", "score 2.30", "In training: score 7.00", "profiling-based", "<b>fused</b>")
    assert [text for text in shown if text not in second.inner_text()] == []
    assert tab.locator("img").count() == 0 and errors == [] and requests == [out.as_uri()]


@pytest.mark.parametrize("length", [100, 6000])
def test_code_has_line_numbers_and_the_failing_line_is_marked(tmp_path, length):
    failed = turn(status="runtime_error")
    failed["reply"] = "```python\n" + "".join(f"x{n} = 0\n" for n in range(1, length)) + "ModelNew = 1\n```"
    failed["verdict"]["feedback"] = f"Runtime error at line {(line := length * 3 // 4)}: x{line} = 0\nNo."
    write_report([write_run(tmp_path / "run", [episode("a", failed)])], tmp_path / "report.html")
    packed = re.search(r'id="details"[^>]*>([^<]+)', (tmp_path / "report.html").read_text())[1]
    (details,) = json.loads(gzip.decompress(b64decode(packed)))
    shown = re.findall(r'class="line( failing)?"><span class="number">(\d+)</span><span class="n">x(\d+)', details)
    assert all(number == name for _, number, name in shown)
    assert ([number for failing, number, _ in shown if failing], 99 <= len(shown) < 3000) == ([str(line)], True)
