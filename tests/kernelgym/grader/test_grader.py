"""`Grader`, the public interface: its cache, its retries and its imports."""

import json
import subprocess
import sys

import pytest

from kernelgym import Grader, Task, UserError, Verdict
from kernelgym.config import GraderConfig
from kernelgym.grader import pipeline
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG, solution, task
from tests.support.in_process import InProcessWorker

LAZY = solution("y = tl.sigmoid(x)", after="out = out * x")


def test_a_verdict_round_trips_through_json(grader):
    for code in (LAZY, DECOY):
        verdict = grader.grade(SWISH, code)
        assert Verdict.from_dict(json.loads(json.dumps(verdict.to_dict()))) == verdict


@pytest.mark.parametrize(("cache", "gradings"), [(True, 2), (False, 3)])
def test_the_same_code_on_the_same_task_is_graded_once(configured, monkeypatch, cache, gradings):
    grader, run_stages, calls = configured(cache=cache), pipeline.run_stages, []
    monkeypatch.setattr(pipeline, "run_stages", lambda *args: calls.append(1) or run_stages(*args))
    first = grader.grade(SWISH, WRONG)
    assert grader.grade(Task("renamed", SWISH.source), f"Try this.\n```python\n{WRONG}```") == first
    assert grader.grade(task("return torch.sigmoid(x)"), WRONG).correct
    assert len(calls) == gradings


@pytest.mark.slow
def test_our_own_failures_are_retried_and_never_kept(monkeypatch):
    with Grader.over(InProcessWorker(GraderConfig(device="sim"))) as grader:
        grader.worker.fork_server.process.kill()
        assert grader.grade(SWISH, HONEST).correct
        with monkeypatch.context() as patch:
            patch.setattr("kernelgym.devices.arena.os.memfd_create", lambda *_: open("/"))  # noqa: PTH123, SIM115
            assert grader.grade(SWISH, WRONG).status == "infra_error"
        assert grader.grade(SWISH, WRONG).status == "incorrect"
        folder = grader.worker.fork_server.folder
    assert not folder.exists()
    with pytest.raises(UserError, match="closed"):
        grader.grade(SWISH, HONEST)


def test_the_grader_needs_none_of_the_training_libraries():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "gymnasium", "transformers", "trl", "vllm", "wandb"]))
import kernelgym, kernelgym.doctor
assert kernelgym.Grader and kernelgym.load_tasks()
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
