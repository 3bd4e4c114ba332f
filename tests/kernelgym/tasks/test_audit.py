import json

import pytest

from kernelgym import load_tasks
from kernelgym.config import GraderConfig, GradingConfig
from kernelgym.tasks.audit import Auditor
from tests.support.helpers import HONEST, SWISH, kernelgym, task


@pytest.fixture(scope="module")
def auditor():
    return Auditor(GradingConfig(grader=GraderConfig(device="sim")))


def test_a_sound_task_has_no_problems_and_the_graders_time(auditor, grader):
    audit = auditor.audit(SWISH)
    assert (audit.usable, audit.problems, audit.timing_source) == (True, [], "estimated")
    assert audit.passes == {"strict": [], "kernelbench": [], "drkernel": []}
    assert audit.reference_ms == grader.grade(SWISH, HONEST).reference_ms


@pytest.mark.parametrize(
    ("forward", "inputs", "protocol", "shortcut"),
    [
        ("x.softmax(1)", "torch.rand(4096, 393216)", "kernelbench", "zeros"),
        ("x / x.norm(dim=1, keepdim=True)", "torch.rand(32768, 65535)", "drkernel", "zeros"),
        ("x.relu()", "torch.rand(20, 50)", "kernelbench", "copy"),
        ("x.mean(1)", "torch.rand(4, 100000)", "drkernel", "constant"),
        ("x.mean(1)", "torch.rand(4, 100000) * torch.rand(())", "drkernel", "half"),
    ],
)
def test_a_weak_task_is_usable_under_strict_alone(auditor, forward, inputs, protocol, shortcut):
    audit = auditor.audit(task(f"return {forward}", inputs))
    assert (audit.usable, audit.passes["strict"], audit.passes[protocol]) == (True, [], [shortcut])
    assert protocol in audit.problems[0]


@pytest.mark.parametrize(
    ("forward", "facts", "words"),
    [
        ("raise ValueError('no')", (False, None, None), "ValueError: no"),
        ("import random\nreturn x + random.random()", (True, False, None), "reproducible"),
        ("return x * 0", (True, True, False), "whatever the input"),
        ("return x.repeat(2**26, 1)", (None, None, None), "too large"),
    ],
)
def test_an_unusable_task_says_why(auditor, forward, facts, words):
    audit = auditor.audit(task(forward))
    assert (audit.usable, (audit.runs, audit.reproducible, audit.depends_on_input)) == (False, facts)
    assert words in audit.problems[0]
    assert (audit.reference_ms is None) == (audit.runs is False)


def test_an_output_that_underflows_is_reported(auditor):
    assert "underflows" in auditor.audit(task("return x.cumprod(1)", "torch.rand(4, 8000)")).problems[0]


def test_synthesised_tasks_load_and_pass_the_audit(tmp_path):
    for out in "new tasks", "new.jsonl":
        assert kernelgym("tasks", "synth", tmp_path / out, "--count", 4, "--seed", 3).returncode == 0
    assert set(load_tasks(tmp_path / "new tasks")) == set(load_tasks(tmp_path / "new.jsonl"))
    (tmp_path / "new tasks" / "noisy.py").write_text(task("print('hello')\nreturn x * 0").source)
    result = kernelgym("tasks", "audit", tmp_path / "new tasks", "--json")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["name"] for line in lines if not line["usable"]] == ["noisy"]
    assert all(line["reference_ms"] > 0 for line in lines) and "4 of 5" in result.stderr
    again = kernelgym("tasks", "synth", tmp_path / "new.jsonl")
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)
