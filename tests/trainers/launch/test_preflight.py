"""The checks that run before a cold start."""

import json

import pytest
import typer

from kernelgym import UserError
from kernelgym.errors import InfraError
from tests.support.helpers import task
from tests.support.training import SHARES_RUN, SHORT, failing_pool, use_pool
from trainers.evaluation.cli import ablate

pytestmark = SHARES_RUN


@pytest.mark.parametrize("fault", ["graders", "tasks", "vllm"])
def test_what_rl_needs_is_tried_before_the_cold_start(train, tmp_path, monkeypatch, fault):
    chat = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    (tmp_path / "bad.py").write_text(task("raise ValueError('no such op')").source)
    if fault == "graders":
        use_pool(monkeypatch, failing_pool())
    overrides, words = {
        "graders": ([], "known good kernel infra_error.*The disk is full"),
        "tasks": ([f"tasks.source={tmp_path / 'bad.py'}", "tasks.holdout=0"], "No training task.*no such op"),
        "vllm": (["policy.engine=vllm", "policy.vllm.python=/bin/false"], "exited while starting"),
    }[fault]
    with pytest.raises((InfraError, UserError), match=words):
        train(f"sft.data={tmp_path / 'chats.jsonl'}", *overrides)
    study = [*SHORT, "ablation.variants={a: {}}", f"sft.data={tmp_path / 'chats.jsonl'}", f"run.dir={tmp_path}/study"]
    if fault != "tasks":
        with pytest.raises(typer.Exit):
            ablate("quickstart", [*study, *overrides])
    assert not list(tmp_path.rglob("sft-metrics.jsonl"))
