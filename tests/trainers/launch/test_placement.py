"""The GPU plan, the memory estimate, and --dry-run."""

import os
import subprocess

import pytest

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.files import CONFIGS
from trainers.cli import train
from trainers.config import Config
from trainers.inference.vllm_server import server_arguments
from trainers.launch.hardware import lay_out
from trainers.launch.memory import model_shape
from trainers.launch.placement import GpuPlan, divide_gpus
from trainers.launch.step_time import DEVICE_SECONDS_PER_VERDICT


def settings(*overrides):
    return load_config(Config, "smollm2-vllm", ["policy.model=tiny", "grader.device=auto", *overrides])


@pytest.mark.parametrize(
    ("count", "overrides", "train", "serve", "grade"),
    [
        (0, [], (), (), ()),
        (1, [], (0,), ((0,),), (0,)),
        (2, [], (0,), ((0,),), (1,)),
        (4, [], (0,), ((1,),), (2, 3)),
        (4, ["pool.gpus=[1]"], (0,), ((2,),), (1,)),
        (4, ["policy.vllm.gpus=[2,3]"], (0,), ((2, 3),), (1,)),
        (4, ["policy.vllm.gpus=[2,3]", "policy.vllm.tensor_parallel=1"], (0,), ((2,), (3,)), (1,)),
        (4, ["train.gpus=[2,3]"], (2, 3), ((0,),), (1,)),
        (3, ["train.processes=2", "policy.vllm.tensor_parallel=1"], (0, 1), ((0,), (1,)), (2,)),
        (3, ["policy.engine=transformers"], (0,), (), (1, 2)),
        (2, ["policy.vllm.url=http://127.0.0.1:1"], (0,), (), (1,)),
        (2, ["grader.device=sim"], (0,), ((1,),), ()),
    ],
)
def test_gpus_are_divided(count, overrides, train, serve, grade):
    plan = lay_out(settings(*overrides), count).gpus
    assert (plan.train, plan.serve, plan.grade) == (train, serve, grade)
    assert plan.sampler_shares_with_grader == (count == 1)
    arguments = server_arguments("m", 8, settings().policy, plan)
    assert ("--enable-sleep-mode" in arguments) == (bool(serve) and serve[0][0] in train)


@pytest.mark.parametrize(
    ("count", "overrides", "words"),
    [
        (2, ["train.gpus=[0,2]"], "names GPU 2, but 2"),
        (2, ["train.gpus=[0,0]"], "twice"),
        (2, ["train.processes=3"], "a GPU of its own"),
        (4, ["policy.vllm.gpus=[1,2,3]", "policy.vllm.tensor_parallel=2"], "does not divide"),
        (2, ["train.overlap=true"], "cannot share GPU 0"),
        (2, ["policy.vllm.sync=nccl"], "to itself"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(count, overrides, words):
    with pytest.raises(UserError, match=words):
        divide_gpus(settings(*overrides), count)


def test_the_listed_models_have_their_published_sizes():
    names = "Qwen/Qwen3-8B-Base", "Qwen/Qwen3-14B-Base", "Qwen/Qwen2.5-Coder-1.5B-Instruct"
    assert [model_shape(name).parameters / 1e9 for name in names] == pytest.approx([8.2, 14.8, 1.54], rel=0.005)


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("trainers.cli.exit_on_sigterm", lambda: None)

    def run(name, *overrides):
        train(name, list(overrides), dry_run=True)
        assert not list(tmp_path.iterdir())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "name", sorted(path.relative_to(CONFIGS).with_suffix("").as_posix() for path in CONFIGS.rglob("*.yaml"))
)
def test_every_shipped_config_passes_a_dry_run_whose_output_is_a_config(name, dry_run, tmp_path):
    # These are for this machine, so their model and tasks would have to be fetched.
    local = ["policy.model=tiny", "tasks.source=chains", "tasks.eval_source=null", "sft.data=demonstrations"]
    output = dry_run(name, *local * name.startswith("smollm2"))
    assert "# GPU plan" in output
    assert "# Memory estimate for" in output
    assert "# Grading load" in output
    assert "Another split" not in output  # no other split is much quicker
    (tmp_path / "printed.yaml").write_text(output)
    assert load_config(Config, tmp_path / "printed.yaml").algorithm == load_config(Config, name).algorithm


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("drkernel-14b train.parallel=ddp", "train.parallel=fsdp"),
        ("drkernel-8b policy.gradient_checkpointing=false", "policy.gradient_checkpointing=true"),
        ("drkernel-14b train.gpus=[0,1,2,3] policy.vllm.tensor_parallel=1", "Sampling needs"),
        ("drkernel-14b policy.vllm.tensor_parallel=3", "40 attention heads over 3"),
        ("drkernel-8b grader.gpu=rtx4090", "they have 24"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused(dry_run, overrides, words):
    with pytest.raises(UserError, match=words):
        dry_run(*overrides.split())


def test_the_grading_load_is_stated_with_a_quicker_split(dry_run):
    six = "[0,1,2,3,4,5]"
    output = dry_run("drkernel-8b", f"train.gpus={six}", f"policy.vllm.gpus={six}", "pool.gpus=[6,7]")
    assert "768 verdicts a step" in output
    assert f"grade     {768 * DEVICE_SECONDS_PER_VERDICT / 2 / 60:.1f} minutes" in output
    overrides = output.partition("Another split")[2].splitlines()[1].lstrip("# ").split()
    assert "pool.gpus=[4,5,6,7]" in overrides
    assert "Another split" not in dry_run("drkernel-8b", *overrides)
    assert "pool.workers=null" in dry_run("drkernel-8b", "pool.workers=1")


def test_a_server_gets_its_share_of_a_gpu_and_whole_prompts_on_a_cpu():
    for gpus, share, expected in (1, None, ["0.9"]), (1, 0.4, ["0.4"]), (0, None, []):
        arguments = server_arguments("m", 8, settings().policy, GpuPlan(serve=((0,),) * gpus, vllm_memory=share))
        assert [one.partition("=")[2] for one in arguments if "gpu-memory" in one] == expected
        assert ("--no-enable-chunked-prefill" in arguments) == (not gpus)


def test_the_lora_config_fits_the_card_that_it_names(dry_run):
    assert "take turns" in dry_run("lora-1gpu", "grader.gpu=rtx4090")


@pytest.mark.parametrize(("sent", "requeued"), [("USR1", True), ("TERM", False)])
def test_the_slurm_script_waits_for_the_save_and_requeues_when_out_of_time(tmp_path, sent, requeued):
    saves = (
        f"trap 'sleep 0.2; echo saved $@; exit 143' TERM\nsleep 0.2; kill -{sent} $PPID\nwhile :; do sleep 0.05; done"
    )
    for name, script in ("kernelgym", saves), ("scontrol", "echo $@"):
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    command = ["bash", CONFIGS / "cluster" / "train.sbatch", "mine"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (143, "saved train mine --resume\n" + "requeue 7\n" * requeued)
