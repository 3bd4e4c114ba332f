"""The adapters for TRL and verl. `test_verifiers.py` has the third."""

import importlib
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
from omegaconf import OmegaConf

from kernelgym import UserError, load_tasks
from kernelgym.adapters import task_dataset
from kernelgym.adapters.trl import KernelReward
from kernelgym.envs.prompts import Prompts
from kernelgym.errors import InfraError
from kernelgym.pool.pool import Pool
from rewards.scores import ScoreConfig, score
from tests.support.helpers import DECOY, HONEST, ROOT, SWISH, WRONG, task
from tests.support.serving import FAILURE, Troubled, serving
from trainers.sft.tiny import build_tiny_policy

BROKEN = task("return 1 / 0")


@pytest.fixture(scope="module")
def url(pool):
    with serving(pool) as client:
        yield client.url


@pytest.fixture
def failing(monkeypatch):
    with Pool([Troubled(fault=FAILURE)]) as pool:
        monkeypatch.setattr("kernelgym.adapters.scorer.open_pool", lambda *_: pool)
        yield


def test_grpo_trainer_takes_a_step_towards_the_honest_kernel(url, tmp_path, monkeypatch):
    """Each whole reply is one token, so that an untrained model writes all three kernels."""
    model, tokenizer = build_tiny_policy([[{"role": "user", "content": SWISH.source}]], seed=0)
    tokenizer.add_tokens([HONEST, WRONG, DECOY])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight.data[-3:] = 0  # equally likely
    model.generation_config.suppress_tokens = list(range(len(tokenizer) - 3))
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "task.py").write_text(SWISH.source)
    monkeypatch.chdir(tmp_path)
    short = "--steps=1", "--tokens=1", "--group=32"
    monkeypatch.setattr("sys.argv", ["", "model", "--tasks=task.py", f"--url={url}", *short])
    trainer = runpy.run_path(str(ROOT / "examples" / "trl_grpo.py"))["trainer"]
    logged = trainer.state.log_history[0]
    assert 0 < logged["kernelgym/correct"] < 1
    assert logged["reward"] > 2 * logged["kernelgym/correct"]
    prompt = tokenizer.apply_chat_template(trainer.train_dataset[0]["prompt"], add_generation_prompt=True)
    with torch.no_grad():
        ids = torch.tensor([prompt["input_ids"]])
        before, after = (one.cpu()(ids).logits[0, -1, -3:].softmax(0) for one in (model, trainer.model))
    assert after[0] > before[0]


def test_the_reward_reads_text_and_chats_and_other_columns(url, pool):
    expected = 2 * score(pool.submit(SWISH, HONEST).result(), ScoreConfig(score="kevin"))
    with closing(KernelReward(pool={"url": url}, reward={"score": "kevin", "scale": 2})) as reward:
        completions = [HONEST, [{"role": "assistant", "content": HONEST}], DECOY, HONEST]
        codes = [SWISH.source] * 3 + [BROKEN.source]
        assert reward(prompts=[""] * 4, completions=completions, code=codes) == [expected, expected, 0, None]
        with pytest.raises(UserError, match="reference_code"):
            reward(prompts=[""], completions=[HONEST], answer=["42"])


def test_trl_gets_no_reward_for_an_infra_error_and_stops_if_it_lasts(failing):
    reward = KernelReward()
    for _ in range(2):
        assert reward(completions=[HONEST], code=[SWISH.source]) == [None]
    with pytest.raises(InfraError, match="disk is full"):
        reward(completions=[HONEST], code=[SWISH.source])


def test_a_misspelt_setting_is_explained():
    with pytest.raises(UserError, match="Did you mean 'url'"):
        KernelReward(pool={"uri": "http://127.0.0.1:1"})


def test_the_data_sets_prompts_follow_the_backend():
    (row,) = task_dataset(SWISH, dtype="bf16", backend="cuda")
    assert row["prompt"] == Prompts("default", "bf16", "cuda").opening(SWISH)
    with pytest.raises(UserError, match="cpp"):
        task_dataset(SWISH, backend="c++")


def as_verl_calls_it(row, reply, reward_kwargs):
    """Call the adapter that the manual names, as verl 0.9's `get_custom_reward_fn` and `NaiveRewardManager` do."""
    page = (ROOT / "docs" / "adapters.md").read_text()
    module, name = re.search(r"function\.path=pkg://(\S+).*?function\.name=(\w+)", page, re.DOTALL).groups()
    return getattr(importlib.import_module(module), name)(
        data_source=row["data_source"],
        solution_str=reply,
        ground_truth=row["reward_model"]["ground_truth"],
        extra_info=row["extra_info"] | {"num_turns": None, "rollout_reward_scores": {}},
        reward_router_address="127.0.0.1:1",
        reward_model_tokenizer=object(),
        **dict(OmegaConf.create(reward_kwargs)),
    )


def test_verl(url, pool):
    good, broken = task_dataset([SWISH, BROKEN])
    calls = (good, HONEST), (good, WRONG), (good, DECOY), (broken, HONEST)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda call: as_verl_calls_it(*call, {"pool": {"url": url}}), calls))
    assert [result["score"] for result in results] == [
        score(pool.submit(SWISH, HONEST).result(), ScoreConfig()),
        0,
        0,
        0,
    ]
    assert [[result[key] for result in results] for key in ("hack", "unscored")] == [[0, 0, 1, 0], [0, 0, 0, 1]]
    assert all(result.keys() == results[0].keys() for result in results)  # verl stacks them by the first one's keys


def test_verl_needs_no_training_library_of_ours_to_reach_a_service(url):
    """verl pins other versions of those libraries, so the manual installs this project without them."""
    program = f"""
import sys
sys.modules.update(dict.fromkeys("torch triton transformers trl peft datasets ray fastapi scipy".split()))
from kernelgym.adapters.verl import compute_score
assert compute_score("", {HONEST!r}, {SWISH.source!r}, pool={{"url": {url!r}}})["correct"]
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=120)


def test_verl_gets_an_exception_for_an_infra_error(failing):
    settings = {"seed": 13}  # the adapter keeps a pool for each set of settings, so no other test may use these
    with pytest.raises(InfraError, match="disk is full"):
        as_verl_calls_it(task_dataset(SWISH)[0], HONEST, settings)


def test_the_data_for_verl_holds_every_task_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "verl_data.py"))
    train, test = load_tasks("train.parquet"), load_tasks("test.parquet")
    assert sorted(one.hash for one in train + test) == sorted(one.hash for one in load_tasks())
    assert test[0].source.strip() in test[0].prompt[0][1]
