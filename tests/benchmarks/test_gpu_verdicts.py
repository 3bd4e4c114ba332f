"""The comparison with verdicts that others recorded on a GPU."""

import json
from contextlib import nullcontext

import pytest

from benchmarks import gpu_verdicts
from benchmarks.gpu_verdicts import DLBLAS, THEIRS, Store
from benchmarks.recorded import balanced_sample, read_rows
from kernelgym import UserError, Verdict
from rewards.verdict import Status
from tests.support.helpers import HONEST, SWISH, WRONG


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "task.py").write_text(SWISH.source)
    lines = ["task,program,gpu,kernel_ms"]
    for number in range(12):
        code, recorded = (WRONG, "mismatch,") if number % 3 else (HONEST, "pass,0.5")
        (tmp_path / f"{number}.json").write_text(json.dumps({"code": code}))
        lines.append(f"task.py,{number}.json,{recorded}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    return read_rows(tmp_path, tmp_path / "list.csv", kernelbench=tmp_path)


def test_a_sample_is_half_passes_and_follows_its_seed(rows):
    sample = balanced_sample(rows, 6, seed=0)
    assert sorted(row.kernel_ms or 0 for row in sample) == [0, 0, 0, 0.5, 0.5, 0.5]
    assert sample == balanced_sample(rows, 6, seed=0) != balanced_sample(rows, 6, seed=1)
    with pytest.raises(UserError, match="needs 5 passes"):
        balanced_sample(rows, 10, seed=0)


@pytest.mark.usefixtures("rows")
def test_a_list_without_its_tasks_is_refused(tmp_path):
    with pytest.raises(UserError, match="needs a checkout of KernelBench"):
        read_rows(tmp_path, tmp_path / "list.csv")


def test_a_killed_run_resumes_under_the_same_settings(rows, pool, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_verdicts, "open_pool", lambda *_, **__: nullcontext(pool))
    Store(file := tmp_path / "store.jsonl", DLBLAS).add(rows[0].name, Verdict(status=Status.TIMEOUT))
    file.write_text(file.read_text() + '{"name": "1.js')
    graded = gpu_verdicts.grade(rows[:4], DLBLAS, 1, file)
    assert [verdict.status for _, verdict in graded] == ["timeout", "incorrect", "incorrect", "correct"]
    assert (len(Store(file, DLBLAS).verdicts), Store(file, THEIRS).verdicts) == (4, {})
    gpu_verdicts.report(graded)
    assert "3/4 (75.0%)" in capsys.readouterr().out
