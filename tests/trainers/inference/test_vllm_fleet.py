"""Replacing lost servers, and the order of a weight transfer, against stand-ins for vLLM and for the learner."""

import asyncio
import os
import signal
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.stand_in_actors import StandInChat
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from tests.support.helpers import ROOT
from trainers.cluster.machines import Machines
from trainers.config import Config
from trainers.inference.base import Request
from trainers.launch.placement import GpuPlan
from trainers.learner.ranks import RanksLostError
from trainers.rl.weight_sync import NoDirectTransferError, VllmSync
from trainers.types import Scored

REQUESTS = [Request([1], 1, seed, episode=seed) for seed in range(12)]


class StandInLearner:
    steady = nullcontext()

    def __init__(self, folder):
        self._calls, self.fault = folder / "calls", None

    def _note(self, words):
        with self._calls.open("a") as calls:
            print(0, words, file=calls)

    def export(self, folder):
        folder.mkdir()
        self._note("export")

    def send(self, kind, receivers):
        self._note(f"{kind}:{sum(receiver.gpus for receiver in receivers)}")
        if self.fault:
            self.fault()

    def score(self, rows):
        return [Scored([-1.0], 0.0) for _ in rows]

    def digests(self):
        return {}

    release_memory = digests


@pytest.fixture
def serve(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -IS {ROOT}/tests/support/vllm_stand_in.py "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("STAND_IN_FOLDER", str(tmp_path))
    monkeypatch.setattr("trainers.inference.vllm_server.POLL_SECONDS", 0.02)
    syncs, learner = [], StandInLearner(tmp_path)

    def calls():
        return [line.split() for line in (tmp_path / "calls").read_text().splitlines()]

    def serve(servers, *overrides, **plan):
        settings = f"policy.vllm.python={python}", "policy.vllm.retries=0", f"run.dir={tmp_path}"
        config = load_config(Config, "smollm2-vllm", [*settings, *overrides])
        syncs.append(VllmSync(learner, StandInChat(), config, Machines(GpuPlan(cpu_servers=servers, **plan))))

        def pids():
            (tmp_path / "calls").write_text("")
            assert [one.ids for one in runner.run(syncs[-1].engine.generate(REQUESTS))] == [[n] for n in range(12)]
            return sorted({int(pid) for pid, _ in calls()} - {0})

        push, sleep = (lambda work=work: runner.run(work()) for work in (syncs[-1].push, syncs[-1].engine.sleep))
        return SimpleNamespace(push=push, sleep=sleep, pids=pids, calls=calls, learner=learner)

    with asyncio.Runner() as runner:
        yield serve
    for sync in syncs:
        sync.close()
    assert not [child for child in psutil.Process().children() if "vllm_stand_in" in " ".join(child.cmdline())]


@pytest.mark.parametrize("fault", ["killed", "frozen", "stuck"])
@pytest.mark.parametrize("servers", [1, 2])
def test_a_lost_server_is_replaced_and_every_request_is_answered(serve, tmp_path, caplog, servers, fault):
    (run := serve(servers, "train.hang_seconds=1")).push()
    lost, *others = run.pids()
    if fault == "stuck":
        (tmp_path / f"hang-{lost}").touch()
    else:
        os.kill(lost, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    run.pids()
    while len(after := run.pids()) < servers:
        run.push()
    assert (set(others) < set(after), psutil.pid_exists(lost), caplog.text.count("will be replaced")) == (
        True,
        False,
        1,
    )


def test_a_server_that_is_lost_between_steps_gets_the_new_weights(serve):
    (run := serve(1, sync="nccl")).push()
    os.kill(*run.pids(), signal.SIGKILL)
    run.push()
    assert [call for pid, call in run.calls() if pid == "0"] == ["export"]
    run.pids()
    run.push()
    assert [call for pid, call in run.calls() if pid == "0"] == ["nccl:2"]


def test_replacements_are_bounded(serve, tmp_path, caplog):
    (run := serve(1, "train.max_restarts=2")).push()
    (tmp_path / "broken").touch()
    os.kill(*run.pids(), signal.SIGKILL)
    with pytest.raises(InfraError, match=r"(?s)no restart left.*no memory"):
        run.pids()
    assert caplog.text.count("will be replaced") == 2


def test_weights_by_ipc_arrive_before_the_cache_is_woken_and_on_no_port(serve):
    (run := serve(1, sync="ipc", vllm_memory=0.5)).push()
    (pid,) = run.pids()
    assert not psutil.Process(pid).net_connections("inet")
    run.push()
    order = ["/sleep?level=1", "/wake_up?tags=weights", "ipc:2", "/wake_up?tags=kv_cache"]
    assert [call for _, call in run.calls() if "completions" not in call] == [
        *order,
        "/weight_checker",
        "/reset_prefix_cache",
    ]


@pytest.mark.parametrize(
    ("chosen", "pushes", "error"),
    [("null", 0, NoDirectTransferError), ("nccl", 0, RanksLostError), ("null", 1, RanksLostError)],
)
def test_only_a_first_transfer_that_nobody_asked_for_falls_back_to_the_disk(serve, chosen, pushes, error):
    run = serve(2, f"policy.vllm.sync={chosen}", sync="nccl")
    for _ in range(pushes):
        run.push()
    run.learner.fault = lambda: 1 / 0
    with pytest.raises(error, match="division by zero"):
        run.push()


def test_a_first_transfer_must_give_the_weights_that_came_from_disk(serve, tmp_path):
    run = serve(1, sync="nccl")
    run.learner.fault = (tmp_path / "garbled").touch
    with pytest.raises(NoDirectTransferError, match="layer is not the same by nccl as from disk"):
        run.push()


def test_a_server_that_freezes_on_a_shared_gpu_has_gone_before_others_use_that(serve):
    (run := serve(1, "train.hang_seconds=0.5", vllm_memory=0.5)).push()
    os.kill(frozen := run.pids()[0], signal.SIGSTOP)
    run.sleep()
    assert not psutil.pid_exists(frozen)
