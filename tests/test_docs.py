import re

import pytest

from kernelgym import Task, Verdict
from kernelgym.config import CHECKS
from rewards.verdict import Status
from tests.helpers import ROOT, solution


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(("page", "printed"), [("environment.md", "no_code"), ("grading.md", "hack")])
def test_snippets_run(page, printed, capsys):
    for snippet in snippets(page):
        exec(snippet, {})
        assert printed in capsys.readouterr().out


def test_the_example_score_runs():
    exec(*snippets("training.md"), names := {})
    assert names["log_speedup"](Verdict(status=Status.CORRECT, speedup=1.0)) == pytest.approx(0.693, abs=1e-3)


def test_the_example_task_can_referee(grader):
    (source,) = snippets("tasks.md")
    accepting = solution().replace("    def forward", "    def __init__(self, _): super().__init__()\n    def forward")
    assert grader.grade(Task("example", source), accepting).status == "incorrect"


def test_every_check_is_described():
    assert [name for name in CHECKS if f"| `{name}` |" not in (ROOT / "docs" / "grading.md").read_text()] == []
