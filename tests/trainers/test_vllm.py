"""Against a real vLLM server: `make test-vllm`. On a GPU machine: `pytest -m vllm`."""

import asyncio
import json
import os
import sys
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
import torch

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.errors import InfraError
from tests.support.base_model import base_model, write_chats
from tests.support.helpers import SWISH, kernelgym
from trainers import hf
from trainers.config import Config
from trainers.hardware import settle_gpus
from trainers.learner.learner import Learner
from trainers.learner.ranks import OwnProcess
from trainers.policies.base import Request
from trainers.policies.vllm import PROBE_PROMPT_TOKENS, VllmEngine
from trainers.policies.vllm_client import VllmClient
from trainers.policies.vllm_server import VllmServer, free_ports
from trainers.policies.vllm_weights import DiskSync
from trainers.records import Row

pytestmark = pytest.mark.vllm
PYTHON = f"policy.vllm.python={os.environ.get('VLLM_PYTHON', sys.executable)}"
CACHE_BLOCK = 128


def run(config, folder, *overrides):
    result = kernelgym("train", config, PYTHON, f"run.dir={folder}", *overrides, timeout=2400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or ())]
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_a_cold_start_and_rl_steps_from_the_shipped_config(tmp_path):
    short = ["sft.demonstrations=64", "env.max_turns=1", "tasks.holdout=0", "train.steps=2"]
    metrics = run("smollm2-vllm", tmp_path, *short)
    assert [line["sync/logprob_gap"] < 1e-4 for line in metrics] == [True] * 3
    assert all(line["train/logprob_gap"] < 1e-4 for line in metrics[1:])
    assert any(line["train/correct"] > 0 for line in metrics[1:])
    assert any(line["train/grad_norm"] > 0 for line in metrics[1:])


def test_a_base_models_checkpoint_stops_under_a_plain_server(tmp_path):
    data = write_chats(tmp_path / "chats.jsonl")
    settings = f"policy.model={base_model(tmp_path / 'base')}", "policy.chat_template=chatml", f"run.dir={tmp_path}/run"
    assert kernelgym("sft", "quickstart", data, *settings, "sft.epochs=40", "sft.learning_rate=1e-2").returncode == 0
    plain = [f"--model={tmp_path}/run/checkpoints/step-0", "--enforce-eager", "--max-model-len=128", "--dtype=float32"]
    policy = load_config(Config, "smollm2-vllm", [PYTHON]).policy
    with closing(VllmServer(plain, *free_ports(1), (), policy, tmp_path / "vllm.log")) as server:
        asyncio.run(server.wait_until_ready(900))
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
        (0, [*SHARDED, "train.overlap=true"]),
        pytest.param(1, ["grader.device=cuda", "policy.vllm.gpus=[0]", "pool.gpus=[0]"], marks=pytest.mark.gpu),
        pytest.param(1, ["policy.lora.rank=8", "policy.precision=bf16", "policy.vllm.gpus=[0]"], marks=pytest.mark.gpu),
        pytest.param(2, [*SHARDED, "policy.vllm.gpus=[0,1]", "policy.vllm.tensor_parallel=1"], marks=pytest.mark.gpu),
        pytest.param(2, ["policy.vllm.sync=nccl", "policy.vllm.gpus=[1]", "train.overlap=true"], marks=pytest.mark.gpu),
        pytest.param(2, ["policy.vllm.gpus=[0,1]", "policy.precision=fp16"], marks=pytest.mark.gpu),
        pytest.param(3, [*SHARDED, "policy.vllm.sync=nccl", "policy.vllm.gpus=[2]"], marks=pytest.mark.gpu),
    ],
    ids=[
        "sharded-overlap",
        "all-on-one-gpu",
        "lora-asleep",
        "sharded-asleep",
        "nccl",
        "tensor-parallel",
        "sharded-nccl",
    ],
)
def test_a_run_on_each_layout(tmp_path, gpus, overrides):
    if torch.cuda.device_count() < gpus or (not gpus and torch.cuda.is_available()):
        pytest.skip(f"is for a machine with {gpus} GPUs")
    metrics = run("quickstart", tmp_path, *SMALL, *overrides)
    stale = "train.overlap=true" in overrides
    assert [line["train/staleness"] for line in metrics[1:]] == [0, stale, stale]
    assert all(line["train/grad_norm"] > 0 and "sync/logprob_gap" in line for line in metrics[1:])
    if stale:
        assert metrics[1]["train/logprob_gap"] < 1e-3 < metrics[2]["train/logprob_gap"]


def test_doctor_trains(tmp_path):
    result = kernelgym("doctor", "--train", PYTHON, cwd=tmp_path, timeout=2400)
    assert (result.returncode, "two training steps" in result.stdout) == (0, True), result.stdout + result.stderr


@contextmanager
def served(folder, *overrides):
    config = load_config(Config, "smollm2-vllm", [PYTHON, "policy.temperature=0.7", *overrides])
    learner = Learner(OwnProcess(), config, config.policy.model, config.policy.model)
    assert learner.model.config.tie_word_embeddings
    chat = hf.load_chat(config.policy.model, config.policy)
    with closing(VllmEngine(learner, chat, config.policy, settle_gpus(config), folder)) as engine:
        assert update(engine) < 1e-4
        yield engine, learner, chat, config


def update(engine):
    return asyncio.run(engine.update())["sync/logprob_gap"]


@torch.no_grad()
def disturb(learner, size):
    torch.manual_seed(0)
    for parameter in learner.model.parameters():
        if parameter.requires_grad:
            parameter.add_(size * (parameter.abs() + 0.1) * torch.randn_like(parameter))


async def nothing(*_):
    pass


def test_weights_from_disk(tmp_path, monkeypatch):
    assert PROBE_PROMPT_TOKENS > CACHE_BLOCK
    with served(tmp_path) as (engine, learner, chat, config):
        prompt = chat.prompt_ids([{"role": "user", "content": "Reply with one word: what colour is grass?"}])
        requests = [Request(prompt, 40, 1), Request(prompt, 40, 1), Request(prompt, 2, 2)]
        first, again, cut = asyncio.run(engine.generate(requests))
        assert first.ids == again.ids
        assert (first.finished, first.ids[-1] in chat.stop_ids, cut.finished, len(cut.ids)) == (True, True, False, 2)
        assert first.logprobs == pytest.approx(learner.score([Row(prompt, first.ids)])[0].logprobs, abs=1e-3)

        disturb(learner, 0.03)
        with pytest.raises(InfraError, match="differ from the trainer's"):
            asyncio.run(engine.verify())
        with monkeypatch.context() as fault, pytest.raises(InfraError, match="differ from the trainer's"):
            fault.setattr(VllmClient, "reset_prefix_cache", nothing)
            update(engine)
        assert update(engine) < 1e-4

        disturb(learner, 1e-6)  # far too little for log-probabilities to show
        with monkeypatch.context() as fault, pytest.raises(InfraError, match="kept its old"):
            fault.setattr(DiskSync, "_transfer", nothing)
            update(engine)
        engine._gpus = replace(engine._gpus, vllm_memory=0.5)  # on a CPU, sleep pauses it and frees nothing
        asyncio.run(engine.sleep())
        assert update(engine) < 1e-4

        disturb(learner, 0.01)
        vllm = config.policy.vllm.model_copy(update={"url": [engine.clients[0].url]})
        by_url = config.policy.model_copy(update={"vllm": vllm})
        with closing(VllmEngine(learner, chat, by_url, engine._gpus, tmp_path / "other")) as other:
            assert update(other) < 1e-4

        engine._servers[0].close()
        with pytest.raises(InfraError, match="did not answer"):
            asyncio.run(engine.generate(requests))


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
    with served(tmp_path, "policy.lora.rank=8") as (engine, learner, chat, _):
        for _ in range(2):
            disturb(learner, 0.05)
            with pytest.raises(InfraError, match="differ from the trainer's"):
                asyncio.run(engine.verify())
            assert update(engine) < 1e-4

        url = engine.clients[0].url
        teacher = f"policy.api.url={url}/v1", "policy.api.body={model: null, min_tokens: 3, stop: [' ']}"
        few = "collect.tasks=1", "pool.kind=local", "pool.workers=1", f"run.dir={tmp_path / 'teacher'}"
        result = kernelgym("collect", "smollm2-vllm", *teacher, *few)
        assert result.returncode == 0, result.stderr
        turns = json.loads((tmp_path / "teacher" / "episodes" / "collect-1.jsonl").read_text())["turns"]
        assert [bool(turn["reply"]) for turn in turns] == [True, True]

        whole = load_config(Config, "smollm2-vllm", [f"policy.vllm.url={url}"])
        learner = Learner(OwnProcess(), whole, whole.policy.model, whole.policy.model)
        other = VllmEngine(learner, chat, whole.policy, engine._gpus, tmp_path / "whole")
        with closing(other), pytest.raises(UserError, match="tied embeddings"):
            update(other)
        assert not json.loads((tmp_path / "whole" / "untied-model" / "config.json").read_text())["tie_word_embeddings"]
