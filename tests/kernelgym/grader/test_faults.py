"""Cases of the kinds of fault that users and a drifting policy find. They are model-written and model-labelled."""

import json

import pytest

from kernelgym import Task
from tests.support.helpers import ROOT

FAULTS = ROOT / "tests" / "faults"
# A task runs in the referee's own process, so these would change or end the process that runs the tests.
CHANGE_THE_PROCESS = {"task_sets_default_device", "task_sets_default_dtype", "after_default_dtype", "task_exits"}
NOT_RUN = pytest.mark.xfail(reason="a task can change the process that it runs in", run=False)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case["name"], marks=[NOT_RUN] * (case["name"] in CHANGE_THE_PROCESS))
        for case in json.loads((FAULTS / "cases.json").read_text())
    ],
)
def test_case_gets_its_verdict(case, configured):
    settings = dict(setting.removeprefix("grader.").split("=") for setting in case.get("settings", ()))
    grader = configured(timeout=60, **settings)
    verdict = grader.grade(Task.from_file(FAULTS / case["task"]), (FAULTS / case["solution"]).read_text())
    assert verdict.status in case["status"], f"{case['why']}\n{verdict.feedback}"
    for figure in ("coverage", "speedup") if verdict.correct else ():
        low, high = case.get(figure, (0, float("inf")))
        assert low <= getattr(verdict, figure) <= high, case["why"]
