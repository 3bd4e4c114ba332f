import json
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from kernelgym.pool.pool import Pool
from tests.support.cli import run_in_process
from tests.support.helpers import HONEST, SWISH, WRONG, kernelgym
from tests.support.serving import Troubled


@pytest.fixture
def folder(tmp_path):
    files = {"task.py": SWISH.source, "honest.py": HONEST, "wrong é.md": f"```python\n{WRONG}```", "broken.py": "1/0"}
    files |= {"bad.jsonl": '{"task": "task.py", "solution": "honest.py"}\n{"task": "task.py"}\n', "cut.jsonl": "\n{"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


@pytest.mark.parametrize(
    ("task", "solution", "code", "status"),
    [
        ("builtin/swish", "honest.py", 0, "correct"),
        ("task.py", "wrong é.md", 1, "incorrect"),
        ("broken.py", "honest.py", 2, "task_error"),
    ],
)
def test_check(configured, folder, task, solution, code, status):
    result = run_in_process("check", task, solution, "--json", "grader.device=sim", cwd=folder, configured=configured)
    assert (result.returncode, json.loads(result.stdout)["status"]) == (code, status)


def test_the_profile_is_printed_under_its_source(configured, folder):
    result = run_in_process("check", "task.py", "honest.py", "grader.device=sim", cwd=folder, configured=configured)
    assert "Profile (estimated):\n" in result.stdout


def test_a_batch_prints_only_verdicts_and_in_order(folder):
    """This one runs `check` in a process of its own, with a grader of its own."""
    (folder / "noisy.py").write_text("print('from the task')\n" + SWISH.source)
    pairs = [("task.py", "wrong é.md"), ("broken.py", "honest.py"), ("noisy.py", "honest.py")]
    lines = [json.dumps({"task": task, "solution": solution, "note": 1}) for task, solution in pairs]
    (folder / "batch.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    result = kernelgym("check", "--batch", folder / "batch.jsonl", "grader.device=sim", "pool.workers=2")
    assert (result.returncode, "Graded: 3/3" in result.stderr) == (0, True)
    assert [json.loads(line)["status"] for line in result.stdout.splitlines()] == ["incorrect", "task_error", "correct"]


@pytest.mark.parametrize("command", ["check --batch batch.json", "tasks audit task.py"])
def test_a_failure_of_the_grader_is_printed_and_fails_the_command(folder, monkeypatch, command):
    (folder / "batch.json").write_text(json.dumps([{"task": "task.py", "solution": "honest.py"}]))
    worker = Troubled(fault=OSError("the disk is full"))
    worker.audit = lambda task: worker.grade(task, "")
    monkeypatch.setattr("kernelgym.pool.start.open_pool", lambda *_: Pool([worker]))
    result = run_in_process(*command.split(), cwd=folder)
    assert (result.returncode, "disk is full" in result.stdout, "failed on 1 of" in result.stderr) == (2, True, True)


@pytest.mark.parametrize("text", ["", "[]", "\n\n"])
def test_an_empty_batch_is_said_to_be_empty(folder, text):
    (folder / "batch.json").write_text(text)
    result = run_in_process("check", "--batch", "batch.json", cwd=folder)
    assert (result.returncode, result.stdout, "is empty" in result.stderr) == (0, "", True)


def test_names_are_listed_as_plain_text_in_any_locale(folder, monkeypatch):
    (folder / "rows.jsonl").write_text(json.dumps({"name": "café \x1b[2J\n", "code": SWISH.source}))
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert r"caf\xe9 \x1b[2J" in kernelgym("tasks", "list", folder / "rows.jsonl").stdout


def test_version():
    assert kernelgym("--version").stdout == f"kernelgym {version('kernelgym')}\n"


@pytest.mark.parametrize("name", ["rewards.py", "rewards/__init__.py", "trainers.py"])
def test_a_module_that_hides_ours_is_named(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text("raise SystemExit('this must not run')")
    result = kernelgym("--help", cwd=folder)  # as python -m, which looks in the working folder first
    assert result.returncode != 0
    assert f"{folder / name} hides KernelGym's own package" in result.stderr.splitlines()[-1]


NO_SLOW_IMPORTS = "import sys; sys.modules.update(torch=None, ray=None); from kernelgym.cli.app import main; main()"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check task.py", "a task and a solution"),
        ("check gone.py honest.py", "gone.py"),
        ("check task.py gone.md", "gone.md"),
        ("check builtin honest.py", "Name one"),
        ("check task.py honest.py grader.timout=1", "'grader.timout'. Did you mean 'timeout'?"),
        ("check task.py honest.py grader.gpu=h1000", "Did you mean 'h100'?"),
        ("check task.py honest.py grader.skip_checks=[nokernel]", "Did you mean 'no_kernel'?"),
        ("check task.py honest.py extra", "'extra'"),
        ("check --batch bad.jsonl", "bad.jsonl, line 2"),
        ("check --batch cut.jsonl", "cut.jsonl, line 2"),
        ("train gone.yaml", "gone.yaml"),
        ("train quickstart train.steps=many", "'many' for 'train.steps'"),
        ("train quickstart algorithm.estimator=ppo", "'ppo'"),
        ("train quickstart policy.model=./gone", "./gone"),
        ("train quickstart policy.model=not!a!name", "not!a!name"),
        ("train quickstart tasks.source=gone", "gone"),
        ("train quickstart tasks.source=builtin", "tasks.source=chains"),
        ("train quickstart tasks.holdout=99999", "tasks.holdout"),
        ("train quickstart env.prompt=gone", "gone"),
        ("train quickstart sft.data=bad.jsonl", "bad.jsonl, line 1"),
        ("train quickstart run.dir=.", "never overwritten"),
        ("train quickstart run.dir=task.py/run", "task.py is not a folder"),
        ("train quickstart policy.engine=vllm policy.vllm.python=gone", "gone"),
        ("train quickstart policy.engine=vllm policy.vllm.url=http://127.0.0.1:PORT", "No vLLM server"),
        ("train quickstart pool.address=127.0.0.1:PORT", "pool.address"),
        ("sft quickstart sft.data=null", "sft.data"),
    ],
)
def test_bad_input_gets_one_message_before_anything_slow(folder, arguments, words):
    before = sorted(folder.iterdir())
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        arguments = arguments.replace("PORT", str(closed.getsockname()[1])).split()
        command = [sys.executable, "-c", NO_SLOW_IMPORTS, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert sorted(folder.iterdir()) == before
