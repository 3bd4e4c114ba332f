"""Cases of the kinds of fault that users and a drifting policy find. They are model-written and model-labelled."""

import json

import pytest

from kernelgym import Task
from tests.support.helpers import ROOT

FAULTS = ROOT / "tests" / "faults"


@pytest.mark.parametrize("case", json.loads((FAULTS / "cases.json").read_text()), ids=lambda case: case["name"])
def test_case_gets_its_verdict(case, isolated):
    settings = dict(setting.removeprefix("grader.").split("=") for setting in case.get("settings", ()))
    grader = isolated(int(settings.pop("seed", 0)), timeout=60, **settings)
    verdict = grader.grade(Task.from_file(FAULTS / case["task"]), (FAULTS / case["solution"]).read_text())
    assert verdict.status in case["status"], f"{case['why']}\n{verdict.feedback}"
    for figure in ("coverage", "speedup") if verdict.correct else ():
        low, high = case.get(figure, (0, float("inf")))
        assert low <= getattr(verdict, figure) <= high, case["why"]
