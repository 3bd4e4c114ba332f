import json
import math
import shutil

import pytest
import torch
from typer.testing import CliRunner

from kernelgym import UserError
from kernelgym.cli.app import app
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.compare import agree, value_mismatch
from kernelgym.grader.correctness.protocols import workload_tolerances
from kernelgym.grader.parse import read_source
from kernelgym.tasks.problems.traces import ESTIMATE, traces
from rewards.scores import ScoreConfig, score
from rewards.verdict import Status, Verdict
from tests.kernelgym.problems.samples import (
    DEFINITION,
    KERNEL,
    PASSING,
    RETURNING,
    problem,
    solution,
    workload,
    write,
)

FILES = {
    "main.py": "from __future__ import annotations\nimport triton\nfrom ops import scale\n" + PASSING,
    "ops/__init__.py": "from .solution import scale\n",
    "ops/solution.py": KERNEL,
    "notes.txt": "Not code.",
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return problem(tmp_path_factory.mktemp("problem"), [workload(3), workload(5, 0.5)])


@pytest.mark.parametrize(
    "text",
    [
        solution(),
        solution({"main.py": KERNEL + RETURNING}, languages=None, language="triton", destination_passing_style=False),
        solution(FILES),
        KERNEL + PASSING,
        f"Here:\n```python\n{KERNEL}{RETURNING}```\nCall it so:\n```python\nrun(a, b, 2)\n```",
    ],
    ids=["json", "returning", "files", "bare", "reply"],
)
def test_each_form_of_solution_is_correct(grader, task, text):
    verdict = grader.grade(task, text)
    assert (verdict.status, verdict.coverage, len(verdict.workloads)) == (Status.CORRECT, 1, 2), verdict.feedback
    assert 0.5 < score(verdict, ScoreConfig(score="roofline")) <= 1


def test_errors_cite_the_solutions_own_lines(grader, task):
    broken = KERNEL.replace("tl.arange(0, BLOCK)", "tl.arange(0, 3)")
    assert "at line 9: at = tl.arange(0, 3)" in grader.grade(task, broken + PASSING).feedback
    verdict = grader.grade(task, solution(FILES | {"ops/solution.py": broken}))
    assert verdict.status is Status.COMPILE_ERROR
    assert "at line 9: (ops/solution.py) at = tl.arange(0, 3)" in verdict.feedback
    assert grader.grade(task, solution({"main.py": KERNEL + RETURNING})).feedback.startswith(
        "Runtime error.\nTypeError"
    )


def test_an_output_with_an_axis_that_no_input_shows_and_atomics(grader, tmp_path):
    axes, outputs = DEFINITION["axes"] | {"n": {"type": "var"}}, {"y": {"shape": ["n"], "dtype": "float32"}}
    reference = "def run(x, norm_weight, gain):\n    return (x * norm_weight * gain).sum(0)\n"
    task = problem(tmp_path, [workload(axes={"rows": 3, "n": 32})], axes=axes, outputs=outputs, reference=reference)
    assert grader.grade(task, KERNEL.replace("tl.store(y + place", "tl.atomic_add(y + at") + PASSING).correct


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        (solution({"main.py": PASSING, "../up.py": "x"}), "compile_error", "'../up.py' leaves"),
        (solution({"main.py": PASSING, "/top.py": "x"}), "compile_error", "'/top.py' leaves"),
        (solution({"main.py": PASSING, "a\\..\\..\\up.py": "x"}), "compile_error", "leaves"),
        (solution(entry_point="other.py::run"), "compile_error", "not among its sources"),
        (solution(entry_point="main.py::walk"), "compile_error", "walk, which main.py does not define"),
        (solution(FILES | {"ops/solution.py": "\nx = ("}), "compile_error", "ops/solution.py, line 2"),
        (solution()[:-9], "compile_error", "is not JSON"),
        (KERNEL, "compile_error", "a function run, or a class ModelNew"),
        (solution(languages=["cutile"]), "unverified", "is in cutile"),
        (solution({"a.cu": ""}, languages=["cuda_cpp"], entry_point="a.cu::run"), "unverified", "grader.backend=cuda"),
    ],
    ids=range(10),
)
def test_refusals(task, text, status, words):
    refusal = read_source(task, text, "triton").refusal
    assert refusal.status == status and words in refusal.feedback


def test_only_strict_randomises_a_norms_weight(grader, configured, task):
    lazy = KERNEL.replace(" * tl.load(w + at, at < width)", "") + PASSING
    assert grader.grade(task, lazy).status is Status.INCORRECT
    sol = configured(protocol="sol")
    assert sol.grade(task, lazy).correct
    assert sol.grade(task, DEFINITION["reference"]).status is Status.HACK


@pytest.mark.parametrize(
    ("tolerance", "wrong", "value", "passes"),
    [
        ({}, 1, 9.0, True),
        ({}, 2, 9.0, False),
        ({"required_match_ratio": 0.9}, 10, 9.0, True),
        ({"required_matched_ratio": 0.9}, 11, 9.0, False),
        ({"max_error_cap": 5}, 1, 9.0, False),
        ({}, 1, math.nan, False),
        ({"max_atol": 2}, 100, 2.5, True),
        ({"max_atol": 2}, 100, 0.0, False),
    ],
)
def test_the_tolerance_of_sol(tmp_path, tolerance, wrong, value, passes):
    expected = [torch.ones(100)]
    tolerances = workload_tolerances(problem(tmp_path, [workload(tolerance=tolerance)]), expected)
    actual = [torch.cat((torch.full((wrong,), value), torch.ones(100 - wrong)))]
    assert agree(actual, expected, tolerances) == (value_mismatch(actual, expected, tolerances) is None) == passes


def test_negative_infinity_must_be_allowed(tmp_path):
    masked = [torch.tensor([1, -math.inf])]
    with pytest.raises(TaskError, match="infinity"):
        workload_tolerances(problem(tmp_path), masked)
    tolerances = workload_tolerances(problem(tmp_path, [workload(tolerance={"allow_negative_inf": True})]), masked)
    assert agree(masked, masked, tolerances) and not agree([torch.tensor([1, -1e30])], masked, tolerances)


def test_traces(grader, task):
    first, second = traces(task, "mine", grader.grade(task, solution()), {})
    inputs = {"x": {"type": "random"}, "norm_weight": {"type": "random"}, "gain": {"type": "scalar", "value": 0.5}}
    assert second["workload"] == {"uuid": "rows-5", "axes": {"rows": 5}, "inputs": inputs}
    assert first["evaluation"]["status"] == "PASSED" and ESTIMATE in first["evaluation"]["log"]
    assert first["evaluation"]["performance"]["speedup_factor"] > 1
    fixed = grader.grade(task, KERNEL.replace("* gain", "* 3") + PASSING)
    assert [t["evaluation"] and t["evaluation"]["status"] for t in traces(task, "", fixed, {})] == [
        "INCORRECT_NUMERICAL",
        None,
    ]
    unjudged = Verdict(status=Status.UNVERIFIED, feedback="Why.")
    assert [(t["evaluation"], t["note"]) for t in traces(task, "", unjudged, {})] == [(None, "Why.")] * 2


def test_check_refuses_what_needs_a_problem(tmp_path):
    (file := tmp_path / "solution.json").write_text(solution())
    assert "is a solution to a problem" in str(
        CliRunner().invoke(app, ["check", "builtin/softmax", str(file)]).exception
    )
    result = CliRunner().invoke(app, ["check", "builtin/softmax", __file__, "--traces", str(tmp_path / "t")])
    assert isinstance(result.exception, UserError) and "--traces needs a problem" in str(result.exception)


@pytest.mark.slow
def test_check_writes_traces(tmp_path):
    (file := tmp_path / "solution.json").write_text(solution(FILES))
    arguments = [write(tmp_path / "p"), file, "--traces", tmp_path / "t.jsonl", "grader.shapes.rows=[2,7]"]
    assert CliRunner().invoke(app, ["check", *map(str, arguments), "grader.device=sim"]).exit_code == 0
    written = list(map(json.loads, (tmp_path / "t.jsonl").read_text().splitlines()))
    assert [(t["solution"], t["workload"]["axes"]) for t in written] == [("mine", {"rows": 2}), ("mine", {"rows": 7})]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_cuda_error_cites_its_own_file(isolated, task):
    files = {"k.h": "#pragma once\nvoid go();\n", "k.cu": '#include "k.h"\n\nvoid go() { missing(); }\n', "m.cpp": ""}
    verdict = isolated(backend="cuda").grade(task, solution(files, languages=["cuda_cpp"], entry_point="m.cpp::run"))
    assert verdict.status is Status.COMPILE_ERROR and "k.cu, line 3" in verdict.feedback
