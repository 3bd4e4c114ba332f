import json
import subprocess
import sys

import pytest

from kernelgym import Task, load_tasks
from kernelgym.tasks.similarity import operators
from kernelgym.tasks.size_literals import find_integers
from kernelgym.tasks.workloads import without_list, workloads_of
from tests.support.cli import run_in_process
from tests.support.helpers import ROOT, kernelgym, task
from tests.support.task_files import code, write, write_checkout


def test_list_and_show(tmp_path):
    checkout = write_checkout(tmp_path / "KernelBench")
    rows = [line.split()[1:] for line in run_in_process("tasks", "list", f"{checkout}:id=2").stdout.splitlines()]
    assert rows == [["level", "id", "name"], ["1", "2", "2_ReLU"], ["2", "2", "2_Conv_ReLU"]]
    (facts,) = json.loads(run_in_process("tasks", "list", f"{checkout}:id=19", "--json").stdout)
    assert facts == {"name": "19_Tanh", "level": 1, "id": "19", "entry_point": "Model", "hash": Task("", code(2)).hash}
    assert run_in_process("tasks", "show", f"{checkout}:id=19").stdout.endswith(code(2))
    several = run_in_process("tasks", "show", checkout)
    assert (several.returncode, "holds 5 tasks" in several.stderr) == (2, True)


def test_synthesised_tasks_load_and_pass_the_audit(tmp_path):
    for out in "new tasks", "new.jsonl":
        assert run_in_process("tasks", "synth", tmp_path / out, "--count", 4, "--seed", 3).returncode == 0
    assert set(load_tasks(tmp_path / "new tasks")) == set(load_tasks(tmp_path / "new.jsonl"))
    (tmp_path / "new tasks" / "noisy.py").write_text(task("print('hello')\nreturn x * 0").source)
    result = run_in_process("tasks", "audit", tmp_path / "new tasks", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["name"] for line in lines if not line["usable"]] == ["noisy"]
    assert all(line["reference_ms"] > 0 for line in lines) and "4 of 5" in result.stderr
    again = run_in_process("tasks", "synth", tmp_path / "new.jsonl")
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)


def test_synthesised_tasks_may_have_workloads_and_a_backward_pass(tmp_path):
    options = "--count", 2, "--workloads", 3, "grader.backward=true"
    assert run_in_process("tasks", "synth", tmp_path / "new", *options).returncode == 0
    for made in load_tasks(tmp_path / "new"):
        assert len({str(spec.axes) for spec in workloads_of(made)}) == 3
        plain = Task("", without_list(made.source))
        assert (operators(made), find_integers(made.source)) == (operators(plain), find_integers(plain.source))
    assert (
        "--- workloads ---\n1. batch_size="
        in run_in_process("tasks", "show", f"{tmp_path}/new:hash={made.hash}").stdout
    )
    refused = run_in_process("tasks", "synth", tmp_path / "other", *options, "grader.shapes.batch_size=2")
    assert (refused.returncode, "cannot go with" in refused.stderr) == (2, True)
    (tmp_path / "bad.py").write_text(f"{plain.source}WORKLOADS = 3")
    assert "must be a list" in run_in_process("tasks", "show", tmp_path / "bad.py").stdout


@pytest.mark.parametrize("arguments", ["tasks list a.jsonl", "tasks show a.jsonl:id=1", "check a.jsonl b.py"])
def test_data_sends_no_escape_codes(tmp_path, monkeypatch, arguments):
    red = "\x1b[31m\x9b"
    row = {"code": f"{code(1)}# {red}", "name": f"é{red}", "id": 1, "prompt": red}
    write(tmp_path / "a.jsonl", [row, row | {"id": red}, row | {"level": red}])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = kernelgym(*arguments.split(), cwd=tmp_path)
    assert r"é\x1b[31m\x9b" in result.stdout + result.stderr
    assert not {"\x1b", "\x9b"} & set(result.stdout + result.stderr)


@pytest.mark.parametrize("command", [[], ["list"], ["show"]])
def test_help_has_an_example_and_imports_nothing_slow(command):
    script = "import sys; sys.modules.update(torch=None, pyarrow=None, datasets=None); import kernelgym.__main__"
    arguments = [sys.executable, "-c", script, "tasks", *command, "--help"]
    assert "Example: kernelgym tasks" in subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True).stdout
