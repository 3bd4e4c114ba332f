"""`kernelgym optimize`, with the real grader."""

import ast
import runpy

import pytest
import typer

from kernelgym import UserError
from tests.support.endpoint import completion
from tests.support.helpers import DECOY, HONEST, WRONG, solution
from trainers.evaluation.cli import optimize

pytestmark = pytest.mark.usefixtures("opened")


def test_optimize_goes_on_from_the_best_and_writes_a_module(endpoint, tmp_path, opened):
    lazy = solution("y = tl.sigmoid(x)", after="out = out * x")
    endpoint.script = [completion(f"```python\n{code}```") for code in (lazy, WRONG, HONEST, DECOY)]
    optimize("tasks/level1/1_a.py", [*endpoint.settings, "eval.samples=1", "env.max_turns=2"], rounds=2)
    assert lazy.strip() in endpoint.seen[2][2]["messages"][1]["content"]
    written = tmp_path / "_1_a_kernel.py"
    assert written.read_text().endswith(ast.unparse(ast.parse(HONEST)) + "\n")
    assert ("estimated" in written.read_text(), "ModelNew" in runpy.run_path(str(written))) == (True, True)
    assert len(set(opened)) == 2
    with pytest.raises(UserError, match="never overwritten"):
        optimize("tasks/level1/1_a.py", endpoint.settings)


def test_optimize_says_when_nothing_beat_the_reference(endpoint, tmp_path, capsys):
    endpoint.script = [completion(solution(after="out = out + 0\nout = out * 1"))]
    with pytest.raises(typer.Exit):
        optimize("tasks/level1/1_a.py", [*endpoint.settings, "eval.samples=1", "env.max_turns=1"], rounds=1)
    assert "No kernel beat the reference. The best was 0." in capsys.readouterr().out
    assert not list(tmp_path.glob("*.py"))
    assert "1_a" in next(tmp_path.rglob("report.html")).read_text()
