"""Laying out a cluster, checking its nodes, and advice on the split. None of these starts Ray."""

import os
import subprocess

import pytest
import yaml

from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.files import CONFIGS
from kernelgym.pool.ray_nodes import Card, Node, faults_of, versions
from tests.support.helpers import ROOT
from trainers.cluster.joining import refuse_offered
from trainers.config import Config
from trainers.launch.hardware import lay_out
from trainers.launch.placement import divide_cluster, divide_gpus
from trainers.run.busy import advise, busy_shares


def settings(overrides):
    return load_config(Config, "smollm2-vllm", ["policy.model=tiny", "grader.device=auto", *overrides.split()])


@pytest.mark.parametrize(
    ("overrides", "serve", "grade", "sync"),
    [
        ("", ((0,), (1,)), (), "ipc"),
        ("train.processes=4 policy.vllm.tensor_parallel=2 pool.workers=2", ((0, 1), (2, 3)), (4, 5), "ipc"),
        ("policy.vllm.servers=2 policy.vllm.tensor_parallel=2", ((2, 3), (4, 5)), (), "nccl"),
        ("policy.vllm.servers=1 policy.vllm.python=other", ((2,),), (), "disk"),
        ("policy.lora.rank=8", ((0,), (1,)), (), "lora"),
        ("policy.vllm.url=http://a:1", (), (), "disk"),
    ],
)
def test_counts_lay_out_a_cluster(overrides, serve, grade, sync):
    plan = divide_cluster(settings(f"train.nodes=2 {overrides}"), on_gpu=True)
    assert (plan.serve, plan.grade, plan.sync, plan.ranks_are_actors) == (serve, grade, sync, True)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("train.gpus=[0] policy.vllm.gpus=[1]", "Set train.gpus=null policy.vllm.gpus=null"),
        ("train.processes=3", "does not divide"),
        ("train.processes=6 policy.vllm.tensor_parallel=2", "each machine trains on 3"),
        ("pool.kind=local", "pool.kind=ray"),
        ("train.overlap=true", "policy.vllm.servers"),
        ("policy.vllm.servers=1 policy.vllm.sync=ipc", "on GPUs that train"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        divide_cluster(settings(f"train.nodes=2 {overrides}"), on_gpu=True)


@pytest.mark.parametrize(
    ("count", "overrides", "servers", "sync", "needs_ray"),
    [
        (0, "", 1, "disk", False),
        (0, "policy.vllm.servers=2", 2, "disk", True),
        (1, "", 1, "ipc", False),
        (1, "train.nodes=1", 1, "ipc", False),
        (4, "policy.vllm.servers=2", 2, "nccl", True),
        (4, "policy.vllm.gpus=[0,1]", 1, "disk", False),
    ],
)
def test_one_machine_chooses_a_transfer_and_needs_ray_only_for_several_processes(
    count, overrides, servers, sync, needs_ray
):
    plan = divide_gpus(config := settings(overrides), count)
    assert (plan.servers, plan.sync, plan.needs_ray, config.cluster) == (servers, sync, needs_ray, None)


def test_an_offloaded_optimiser_leaves_more_to_vllm():
    resting, kept = (
        lay_out(load_config(Config, "drkernel-8b", [f"train.offload_optimiser={on}"]), 8) for on in (True, False)
    )
    assert kept.memory.resident - resting.memory.resident == pytest.approx(8 * 8.2e9 / 4 / 2**30, rel=0.01)
    assert (resting.memory.update, resting.gpus.vllm_memory > kept.gpus.vllm_memory) == (kept.memory.update, True)


def test_a_server_on_a_small_card_leaves_room_to_take_a_broadcast():
    apart = "train.gpus=[0]", "policy.vllm.gpus=[1]"
    layouts = (
        lay_out(load_config(Config, "drkernel-8b", [*apart, f"grader.gpu={gpu}"]), 8) for gpu in ("h100", "rtx4090")
    )
    assert [layout.gpus.vllm_alone for layout in layouts] == [0.9, 0.76]


def test_nodes_that_differ_or_share_a_gpu_are_named():
    card, grader = Card("GPU-1", "H100", 80), {name: versions()[name] for name in ("KernelGym's source", "triton")}
    sound = [Node("a", versions() | {"absent here": "1"}, (card,)), Node("b", grader)]
    assert list(faults_of(sound)) == []
    old, broken, twice = faults_of(
        [*sound, Node("c", {"triton": "2.0"}), Node("d", failure="No module"), Node("e", cards=(card,))]
    )
    assert ("c has other versions: triton is 2.0 there" in old, "d cannot run" in broken, "a and e" in twice) == (
        True,
    ) * 3
    refuse_offered([Card("GPU-2", "H100", 80)], sound)
    with pytest.raises(UserError, match="node a also offers"):
        refuse_offered([card], sound)


@pytest.mark.parametrize(
    ("overrides", "seconds", "words"),
    [
        ("", (2, 3, 8), "from sampling (train.processes) to grading"),
        ("policy.vllm.servers=2", (2, 8, 1), "to sampling (policy.vllm.servers)"),
        ("policy.vllm.servers=2", (4, 6, 6), "train.overlap=true"),
        ("policy.vllm.servers=2 train.overlap=true", (3, 9, 9), "The trainer waits"),
        ("policy.vllm.servers=2 train.overlap=true", (9, 3, 3), "Move GPUs to training"),
        ("", (4, 6, 5), None),
    ],
)
def test_advice_names_the_role_that_starves(overrides, seconds, words):
    config, (train, serve, grade) = settings(f"train.nodes=2 {overrides}"), seconds
    line = {"time/step": 10, "time/update": train, "pool/device_seconds": 4 * grade, "pool/workers_idle": 4}
    line |= busy_shares(line, serve)
    assert [line[f"time/busy_{role}"] for role in ("train", "serve", "grade")] == [busy / 10 for busy in seconds]
    gpus = divide_cluster(config, on_gpu=True)
    assert advise([line] * 2, gpus, config) is None
    advice = advise([line] * 3, gpus, config)
    assert words in advice[1] if words else advice is None


def test_the_slurm_script_starts_a_node_on_each_host_and_saves_before_it_stops_them(tmp_path):
    saves = "trap 'sleep 0.2; echo saved $@; exit 143' TERM\nsleep 0.5; kill -USR1 $PPID\nwhile :; do sleep 0.05; done"
    stand_ins = {
        "kernelgym": saves,
        "scontrol": 'if [ $1 = show ]; then printf "1\\n2\\n"; else echo $@; fi',
        "srun": "shift 5; trap 'echo stopped $@; exit' TERM\nwhile :; do sleep 0.05; done",
        "ray": "",
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "[1-2]",
        "SLURM_CPUS_ON_NODE": "8",
        "SLURM_GPUS_PER_NODE": "8",
        "HEAD_IP": "10.0.0.1",
    }
    command, path = ["bash", CONFIGS / "cluster" / "multi-node.sbatch", "mine"], f"{tmp_path}:{os.environ['PATH']}"
    result = subprocess.run(command, env={"PATH": path} | slurm, capture_output=True, text=True, timeout=60)
    saved, requeued, *stopped = result.stdout.splitlines()
    assert (result.returncode, saved, requeued) == (
        143,
        "saved train mine pool.address=10.0.0.1:6386 --resume",
        "requeue 7",
    )
    assert sorted(stopped) == [
        "stopped kernelgym node --address=10.0.0.1:6386",
        "stopped kernelgym node --head --node-ip-address=10.0.0.1 --port=6386",
    ]


def test_the_kuberay_example_has_the_gpus_that_its_config_needs():
    (workers,) = yaml.safe_load((ROOT / "examples" / "kuberay.yaml").read_text())["spec"]["rayClusterSpec"][
        "workerGroupSpecs"
    ]
    each = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    plan = divide_cluster(load_config(Config, "cluster/drkernel-14b-32gpus"), on_gpu=True)
    assert (plan.processes / plan.nodes, len({*plan.train, *plan.sample, *plan.grade})) == (
        each,
        each * workers["replicas"],
    )
