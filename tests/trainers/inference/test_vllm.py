"""Against a real vLLM server: `make test-vllm`. On a GPU machine: `pytest -m vllm`."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks import hosts
from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from tests.support.base_model import base_model, write_chats
from tests.support.helpers import ROOT, SWISH, kernelgym
from tests.support.network import require
from tests.support.training import COLD_START, FEW_TASKS
from trainers import cli, hf
from trainers.cluster.machines import Machines
from trainers.config import Config, changed
from trainers.inference.base import Request
from trainers.inference.vllm_client import VllmClient
from trainers.inference.vllm_server import VllmServer
from trainers.launch.hardware import plan_gpus
from trainers.learner.learner import Learner
from trainers.learner.ranks import OwnProcess
from trainers.rl.weight_sync import PROBE_PROMPT_TOKENS, VllmSync
from trainers.types import Row

pytestmark = pytest.mark.vllm
PYTHON = f"policy.vllm.python={os.environ.get('VLLM_PYTHON', sys.executable)}"
CACHE_BLOCK = 128
SHARES_SHIPPED = pytest.mark.xdist_group("vllm_shipped")


def train(config, folder, *overrides):
    result = kernelgym("train", config, PYTHON, f"run.dir={folder}", *overrides, timeout=2400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or ())]
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A run of the shipped config, with the tiny policy and its sizes. SmolLM2's cold start takes many minutes."""
    tiny = "policy.model=tiny", "policy.max_reply_tokens=48", "sft.batch_size=8", "sft.learning_rate=2e-3"
    short = "env.max_turns=1", "tasks.holdout=0", "train.steps=2", "pool.kind=local", "pool.workers=1"
    folder = tmp_path_factory.mktemp("shipped")
    return folder, train("smollm2-vllm", folder, *tiny, *COLD_START, *short)


@SHARES_SHIPPED
def test_a_cold_start_and_rl_steps_from_the_shipped_config(shipped):
    _, metrics = shipped
    assert [line["sync/logprob_gap"] < 1e-4 for line in metrics] == [True] * 3
    assert all(line["train/logprob_gap"] < 1e-4 for line in metrics[1:])
    assert any(line["train/correct"] > 0 for line in metrics[1:])
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])


def test_vllm_serves_episodes_with_tools(tmp_path, monkeypatch):
    tasks = "tasks.source=opaque-chains:name=neg_key1000,scale_key1001,shift_key1002"
    few = tasks, "tasks.holdout=0", "pool.kind=local", "pool.workers=1"
    monkeypatch.setattr("trainers.cli.exit_on_sigterm", lambda: None)
    cli.sft("quickstart-tools", [*few, "sft.demonstrations=1600", f"run.dir={tmp_path}/cold"])
    start = f"policy.model={tmp_path}/cold/checkpoints/step-0", "sft.data=null", "train.steps=1"
    _, step = train("quickstart-tools", tmp_path / "run", *few, *start, *SMALL[:2])
    assert step["train/calls_profile"] > 0 and step["train/calls_submit"] > 0.5 and step["train/correct"] > 0
    assert step["train/logprob_gap"] < 1e-4 and step["train/grad_norm"] > 0 and step["train/packed_share"] < 1


def test_a_base_models_checkpoint_stops_under_a_plain_server(tmp_path, monkeypatch):
    data = write_chats(tmp_path / "chats.jsonl")
    settings = f"policy.model={base_model(tmp_path / 'base')}", "policy.chat_template=chatml", f"run.dir={tmp_path}/run"
    monkeypatch.setattr("trainers.cli.exit_on_sigterm", lambda: None)
    cli.sft("quickstart", [data, *settings, "sft.epochs=40", "sft.learning_rate=1e-2"])
    plain = [f"--model={tmp_path}/run/checkpoints/step-0", "--enforce-eager", "--max-model-len=128", "--dtype=float32"]
    policy = load_config(Config, "smollm2-vllm", [PYTHON]).policy
    with closing(VllmServer(plain, (), policy, tmp_path / "vllm.log")) as server:
        asyncio.run(server.wait_until_ready(VllmClient(server.url, policy), 900))
        question = {"messages": [{"role": "user", "content": "ping"}], "temperature": 0}
        (choice,) = asyncio.run(VllmClient(server.url, policy).post("/v1/chat/completions", question))["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("pong", "stop")


SMALL = ["policy.engine=vllm", "policy.vllm.args=[--enforce-eager]", "sft.demonstrations=2000", "env.max_turns=2"]
SMALL += ["algorithm.entropy=0.01"]  # so that every step has a gradient
SMALL += ["tasks.holdout=2", "eval.samples=1", "train.steps=3", "train.tasks_per_step=2", "pool.kind=local"]
SHARDED = ["train.processes=2", "train.parallel=fsdp"]


@pytest.mark.parametrize(
    ("gpus", "overrides"),
    [
        pytest.param(0, [*SHARDED, "train.overlap=true"], marks=SHARES_SHIPPED),
        pytest.param(1, ["grader.device=cuda", "policy.vllm.gpus=[0]", "pool.gpus=[0]"], marks=pytest.mark.gpu),
        pytest.param(1, ["policy.lora.rank=8", "policy.precision=bf16", "policy.vllm.gpus=[0]"], marks=pytest.mark.gpu),
        pytest.param(2, [*SHARDED, "policy.vllm.gpus=[0,1]", "policy.vllm.tensor_parallel=1"], marks=pytest.mark.gpu),
        pytest.param(1, ["policy.vllm.sync=ipc", "train.offload_optimiser=true"], marks=pytest.mark.gpu),
        pytest.param(2, [*SHARDED, "policy.vllm.sync=ipc", "policy.vllm.gpus=[0,1]"], marks=pytest.mark.gpu),
        pytest.param(3, ["policy.vllm.sync=nccl", "policy.vllm.servers=2", "grader.device=sim"], marks=pytest.mark.gpu),
        pytest.param(2, ["policy.vllm.sync=nccl", "policy.vllm.gpus=[1]", "train.overlap=true"], marks=pytest.mark.gpu),
        pytest.param(2, ["policy.vllm.gpus=[0,1]", "policy.precision=fp16"], marks=pytest.mark.gpu),
        pytest.param(3, [*SHARDED, "policy.vllm.sync=nccl", "policy.vllm.gpus=[2]"], marks=pytest.mark.gpu),
    ],
    ids=[
        "sharded-overlap",
        "all-on-one-gpu",
        "lora-asleep",
        "sharded-asleep",
        "ipc-offloaded",
        "sharded-ipc",
        "one-broadcast-to-two",
        "nccl",
        "tensor-parallel",
        "sharded-nccl",
    ],
)
def test_a_run_on_each_layout(request, tmp_path, gpus, overrides):
    if torch.cuda.device_count() < gpus or (not gpus and torch.cuda.is_available()):
        pytest.skip(f"is for a machine with {gpus} GPUs")
    if not gpus:  # `test_doctor_trains` has a sharded cold start on a CPU
        start = request.getfixturevalue("shipped")[0] / "checkpoints" / "step-0"
        overrides = [*overrides, FEW_TASKS, f"policy.model={start}", "sft.data=null", "pool.workers=1"]
    metrics = train("quickstart", tmp_path, *SMALL, *overrides)
    stale = "train.overlap=true" in overrides
    assert [line["train/staleness"] for line in metrics[1:]] == [0, stale, stale]
    assert all(line["train/grad_norm"] > 0 and "sync/logprob_gap" in line for line in metrics[1:])
    if stale:
        assert metrics[1]["train/logprob_gap"] < 1e-3 < metrics[2]["train/logprob_gap"]


@SHARES_SHIPPED
def test_a_run_on_three_hosts(shipped):
    require(hosts.ENTER)
    command = [sys.executable, "-m", "benchmarks.cluster", "--short", f"--policy={shipped[0]}/checkpoints/step-0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert (result.returncode, result.stdout.count("| yes")) == (0, 7), result.stdout + result.stderr


def test_doctor_trains(tmp_path):
    result = kernelgym("doctor", "--train", PYTHON, "sft.demonstrations=64", cwd=tmp_path, timeout=2400)
    assert (result.returncode, "two training steps" in result.stdout) == (0, True), result.stdout + result.stderr


@contextmanager
def served(folder, *overrides):
    config = load_config(Config, "smollm2-vllm", [PYTHON, "policy.temperature=0.7", f"run.dir={folder}", *overrides])
    learner = Learner(OwnProcess(), config, config.policy.model, config.policy.model)
    assert learner.model.config.tie_word_embeddings
    chat = hf.load_chat(config.policy.model, config.policy)
    with closing(VllmSync(learner, chat, config, Machines(plan_gpus(config)))) as sync:
        assert update(sync) < 1e-4
        yield sync, learner, chat, config


def update(sync):
    return asyncio.run(sync.push())["sync/logprob_gap"]


@torch.no_grad()
def disturb(learner, size):
    torch.manual_seed(0)
    for parameter in learner.model.parameters():
        if parameter.requires_grad:
            parameter.add_(size * (parameter.abs() + 0.1) * torch.randn_like(parameter))


def post_without(skipped, post=VllmClient.post):
    async def without(client, route, body=None):
        return None if route == skipped else await post(client, route, body)

    return without


def test_weights_from_disk(tmp_path, monkeypatch):
    assert PROBE_PROMPT_TOKENS > CACHE_BLOCK
    with served(tmp_path) as (sync, learner, chat, config):
        prompt = chat.prompt_ids([{"role": "user", "content": "Reply with one word: what colour is grass?"}])
        requests = [Request(prompt, 40, 1), Request(prompt, 40, 1), Request(prompt, 2, 2)]
        first, again, cut = asyncio.run(sync.engine.generate(requests))
        assert first.ids == again.ids
        assert (first.finished, first.ids[-1] in chat.stop_ids, cut.finished, len(cut.ids)) == (True, True, False, 2)
        assert first.logprobs == pytest.approx(learner.score([Row(prompt, first.ids)])[0].logprobs, abs=1e-3)

        disturb(learner, 0.03)
        with pytest.raises(InfraError, match="differ from the trainer's"):
            asyncio.run(sync.verify())
        with monkeypatch.context() as fault, pytest.raises(InfraError, match="differ from the trainer's"):
            fault.setattr(VllmClient, "post", post_without("/reset_prefix_cache"))
            update(sync)
        assert update(sync) < 1e-4

        disturb(learner, 1e-6)  # far too little for log-probabilities to show
        with monkeypatch.context() as fault, pytest.raises(InfraError, match="kept its old"):
            fault.setattr(VllmClient, "post", post_without("/collective_rpc"))
            update(sync)
        machines = sync.engine._machines
        machines.gpus = replace(machines.gpus, vllm_memory=0.5)  # on a CPU, sleep pauses it and frees nothing
        asyncio.run(sync.engine.sleep())
        asyncio.run(sync.engine.wake(weights_only=True))
        assert update(sync) < 1e-4

        disturb(learner, 0.01)
        vllm = config.policy.vllm.model_copy(update={"url": [sync.engine.fleet.live[0].url]})
        by_url = changed(changed(config, "policy", vllm=vllm), "run", dir=str(tmp_path / "other"))
        with closing(VllmSync(learner, chat, by_url, machines)) as other:
            assert update(other) < 1e-4

        server = sync.engine.fleet.live[0]
        assert asyncio.run(server.call("tokens_served")) > len(prompt)
        assert asyncio.run(server.receiver()).gpus == 1
        server.close()
        with pytest.raises(InfraError, match="did not answer"):
            asyncio.run(other.engine.generate(requests))


def test_eval_and_optimize_start_servers_of_their_own(tmp_path):
    (tmp_path / "task.py").write_text(SWISH.source)
    few = "policy.max_reply_tokens=8", "eval.samples=2", "pool.kind=local", "pool.workers=1", "tasks.holdout=2"
    scaling = "eval.turns=3", "eval.history=last", "eval.window=1"
    for folder, arguments, code, words in (
        ("eval", ["eval", "smollm2-vllm", *scaling], 0, "turn3"),
        ("search", ["optimize", "task.py", "--config", "smollm2-vllm", "--rounds=1"], 1, "No kernel beat"),
    ):
        result = kernelgym(*arguments, PYTHON, *few, f"run.dir={folder}", cwd=tmp_path)
        assert (result.returncode, words in result.stdout) == (code, True), result.stdout + result.stderr
    for line in (tmp_path / "eval" / "episodes" / "eval-0.jsonl").read_text().splitlines():
        first, second, third = (len(turn["prompt_ids"]) for turn in json.loads(line)["turns"])
        assert abs(third - second) < (second - first) / 2


def test_weights_by_adapter_and_the_tied_server_under_them(tmp_path):
    with served(tmp_path, "policy.lora.rank=8") as (sync, learner, chat, _):
        for _ in range(2):
            disturb(learner, 0.05)
            with pytest.raises(InfraError, match="differ from the trainer's"):
                asyncio.run(sync.verify())
            assert update(sync) < 1e-4

        url = sync.engine.fleet.live[0].url
        teacher = f"policy.api.url={url}/v1", "policy.api.body={model: null, min_tokens: 3, stop: [' ']}"
        few = "collect.tasks=1", "pool.kind=local", "pool.workers=1", f"run.dir={tmp_path / 'teacher'}"
        result = kernelgym("collect", "smollm2-vllm", *teacher, *few)
        assert result.returncode == 0, result.stderr
        turns = json.loads((tmp_path / "teacher" / "episodes" / "collect-1.jsonl").read_text())["turns"]
        assert [bool(turn["reply"]) for turn in turns] == [True, True]

        whole = load_config(Config, "smollm2-vllm", [f"policy.vllm.url={url}", f"run.dir={tmp_path / 'whole'}"])
        learner = Learner(OwnProcess(), whole, whole.policy.model, whole.policy.model)
        other = VllmSync(learner, chat, whole, Machines(plan_gpus(whole)))
        with closing(other), pytest.raises(UserError, match="tied embeddings"):
            update(other)
        assert not json.loads((tmp_path / "whole" / "untied-model" / "config.json").read_text())["tie_word_embeddings"]
