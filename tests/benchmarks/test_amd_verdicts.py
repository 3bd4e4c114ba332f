"""The comparison with verdicts that others recorded on an MI350X."""

import json

import pytest

from benchmarks.amd_verdicts import at_extremes, read_attempts, report, sample
from kernelgym import Verdict
from kernelgym.tasks.workloads import workloads_of
from rewards.verdict import Status
from tests.kernelgym.problems.samples import KERNEL, workload, write


def judged(*statuses):
    return {"ok": True, "per_workload": [{"workload_uuid": str(at), "status": s} for at, s in enumerate(statuses)]}


def crashed(file):
    return {"ok": False, "per_workload": [], "error": f'Traceback:\n  File "/tmp/run/{file}", line 1'}


@pytest.fixture
def found(tmp_path):
    records = [
        *((f"{KERNEL}# {number}", judged("PASSED", "PASSED")) for number in (0, 0, 1, 2)),
        (f"{KERNEL}# 3", judged("PASSED", "INCORRECT_NUMERICAL")),
        (f"{KERNEL}# 4", crashed("kernel.py")),
        (f"{KERNEL}# 5", crashed("eval_driver.py")),
        ("import torch", judged("RUNTIME_ERROR")),
    ]
    for number in 1, 2:
        about = {"task_id": number, "subset": "L1", "name": f"p{number}"}
        (write(tmp_path / f"problems/{number}") / "metadata.json").write_text(json.dumps(about))
        lines = [workload(rows, tolerance={"max_atol": rows / 8}) for rows in (4, 8, 2, 6)]
        write(tmp_path / f"artifacts/05/workloads/L1/p{number}", lines)
        (folder := tmp_path / f"artifacts/10/run/trajectory/L1__p{number}").mkdir(parents=True)
        for stamp, (source, record) in enumerate(records):
            (folder / f"kernel-{stamp}.py").write_text(source)
            (folder / f"eval-{stamp}.json").write_text(json.dumps(record))
    return read_attempts(tmp_path, tmp_path / "problems")


def test_the_sample_has_every_real_failure_and_passes_from_each_problem(found):
    attempts, crashes = found
    assert (len(attempts), crashes) == (10, 2)
    chosen = sample(attempts, 2, seed=0)
    assert [attempt.name for attempt in chosen if not attempt.passed] == ["1/4", "1/5", "2/4", "2/5"]
    assert sorted(attempt.number for attempt in chosen if attempt.passed) == [1, 2]
    assert chosen == sample(attempts, 5, seed=0)[:6]


def test_the_extreme_workloads_are_graded_at_the_harnesss_own_tolerances(found):
    specs = workloads_of(at_extremes(found[0][0].problem))
    assert [(spec.axes["rows"], spec.tolerance["max_atol"]) for spec in specs] == [(2, 0.25), (8, 1.0)]


def test_unverified_is_a_reject(found, capsys):
    report([(attempt, Verdict(status=Status.UNVERIFIED)) for attempt in found[0]])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("| All"))
    assert [cell.strip() for cell in row.split("|")[2:5]] == ["4/10 (40.0%)", "0/6 (0.0%)", "4/4 (100.0%)"]
