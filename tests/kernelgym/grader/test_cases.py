import json

import pytest

from kernelgym import Task
from tests.support.helpers import CASES

KNOWN_LIMITS: dict[str, str] = {}


def cases():
    for file in sorted(CASES.glob("*.json")):
        for case in json.loads(file.read_text()):
            limit = KNOWN_LIMITS.get(case["name"])
            yield pytest.param(
                case, id=case["name"], marks=[pytest.mark.xfail(reason=limit, strict=True)] * bool(limit)
            )


@pytest.mark.parametrize("case", list(cases()))
def test_case_gets_its_verdict(case, grader, configured):
    if case["status"] == ["timeout"]:
        grader = configured(timeout=2)
    verdict = grader.grade(Task.from_file(CASES / case["task"]), (CASES / case["solution"]).read_bytes().decode())
    assert verdict.status in case["status"], f"{case['why']}\n{verdict.feedback}"
    assert (verdict.speedup is not None) == verdict.correct
    assert bool(verdict.flags) == (verdict.status == "hack")
    assert all(flag.message in verdict.feedback for flag in verdict.flags)
    if verdict.correct:
        low, high = case.get("coverage", (0, 1))
        assert low <= verdict.coverage <= high
