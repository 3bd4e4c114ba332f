"""Reservations and lost ranks, on a real Ray."""

import pytest

from tests.support.network import in_private_network

pytestmark = pytest.mark.slow


def test_the_trainer_and_the_servers_get_their_gpus_before_the_graders(tmp_path):
    """The GPUs are made up, so nothing can start on them. What matters is who is given which."""
    in_private_network(f"""
import asyncio, pytest
from benchmarks.soak import Cluster, NODE, loopback_only
from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.pool.ray_actors import RayActor
from kernelgym.pool.ray_nodes import unreserved, versions
from trainers.cluster.machines import NoRoomError
from trainers.config import Config
from trainers.launch.hardware import plan_gpus
from trainers.launch.pools import Pools

def planned(*overrides):
    ours = "policy.model=tiny", "grader.device=cuda", "train.nodes=2", "pool.join_seconds=0", "run.dir={tmp_path}/run"
    config = load_config(Config, "smollm2-vllm", [*ours, *overrides])
    return config, plan_gpus(config)

def gpus_of(machines, run):
    sites = [asyncio.run(machines.server_site(number, run)) for number in range(machines.gpus.servers)]
    return [site.gpus for site in asyncio.run(machines.trainer_sites(run))], [site.gpus for site in sites]

RayActor.restart = lambda _: time.sleep(600)
with loopback_only():
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={{"num_cpus": 4, "num_gpus": 4, **NODE}})
    try:
        with pytest.raises(UserError, match="needs 2 nodes with GPUs .* and has 1"):
            planned()
        cluster.add_node(num_cpus=4, num_gpus=2, **NODE)
        pools, (config, gpus) = Pools(), planned("train.processes=4", "policy.vllm.tensor_parallel=2")
        assert pools.get(config, gpus).metrics()["workers_starting"] == 2
        trainers, servers = gpus_of(pools.machines(config, gpus), config.folder)
        assert trainers == servers == [("0", "1")] * 2 and len(unreserved().full_nodes) == 1

        config, gpus = planned("train.processes=4", "policy.vllm.servers=2")
        with pytest.raises(UserError, match="1 GPU for grading"):
            pools.get(config, gpus)
        assert sorted(gpus_of(pools.machines(config, gpus), config.folder)[1]) == [("2",), ("3",)]
        with pytest.raises(NoRoomError, match="ranks .3 GPU on each of 2"):
            pools.get(*planned("train.processes=6"))
        versions()["triton"] = "0.1"
        with pytest.raises(UserError, match="triton is .* there and 0.1 here"):
            planned()
    finally:
        ray.shutdown()
        cluster.shutdown()
""")


@pytest.mark.gpu
def test_a_rank_runs_on_the_gpu_that_ray_reserved_and_a_listed_one_is_refused(tmp_path):
    pytest.importorskip("ray")
    in_private_network(f"""
import pytest, torch
from contextlib import closing
from benchmarks.soak import Cluster, NODE, loopback_only
from kernelgym import UserError
from kernelgym.config import load_config
from kernelgym.pool.ray_nodes import survey, unreserved, visible_cards
from trainers.cluster.machines import open_machines
from trainers.config import Config
from trainers.launch.hardware import plan_gpus
from trainers.learner.ranks import open_ranks

class Rank:
    def card(self):
        return str(torch.cuda.get_device_properties(torch.ones(1).cuda().device).uuid), torch.cuda.device_count()

def planned(*overrides):
    ours = "policy.model=tiny", "grader.device=cuda", "pool.address=auto", "run.dir={tmp_path}"
    config = load_config(Config, "smollm2-vllm", [*ours, *overrides])
    return config, open_machines(config, plan_gpus(config))

cards = visible_cards()
with loopback_only():
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={{"num_gpus": len(cards), **NODE}})
    try:
        assert [node.cards for node in survey()] == [cards]
        with pytest.raises(UserError, match="also offers it to the graders"):
            planned("train.gpus=[0]")
        config, machines = planned("train.nodes=1")
        with closing(open_ranks(config, machines)) as ranks:
            ranks.start(Rank)
            ((uuid, visible),) = ranks.call("card", [()])
        assert (uuid in [card.uuid for card in cards], visible, unreserved().gpus) == (True, 1, len(cards) - 1)
    finally:
        ray.shutdown()
        cluster.shutdown()
""")


def test_an_actor_that_dies_freezes_or_is_stuck_is_found(tmp_path):
    in_private_network(f"""
import pytest, signal
from contextlib import closing
from kernelgym.grader.blame import WorkerLostError
from kernelgym.pool import ray_actors
from kernelgym.pool.ray_start import start_local_ray
from trainers.cluster.site import Site
from trainers.learner.ranks import RanksLostError
from trainers.learner.ray_ranks import RayRanks

class Rank:
    def work(self, what):
        if what == "slow":  # it writes, as a long save does
            for _ in range(14):
                Path(os.devnull).write_bytes(bytes(2**25))
                time.sleep(0.5)
        elif what == "stuck":
            time.sleep(600)
        elif what:
            os.kill(os.getpid(), what)
        return what
    judge = work

start_local_ray([], trains=True)
for faults, words in [
    (("stuck", signal.SIGKILL), "rank 1 at 127.0.0.1 was lost"),
    ((signal.SIGSTOP, "slow"), "rank 0 at 127.0.0.1 showed no progress"),
    (("stuck", "stuck"), "ranks showed no progress in 'work'"),
]:
    with closing(RayRanks([Site(strategy="DEFAULT")], 2, Path("{tmp_path}"), 120)) as ranks:
        ranks.start(Rank)
        ranks._hang_seconds = 4
        if faults[1] == "stuck":
            assert ranks.call("work", [("slow",), ("",)]) == ["slow", ""]
        with pytest.raises(RanksLostError, match=words):
            ranks.call("work", [(fault,) for fault in faults])
        with pytest.raises(RanksLostError, match="out of step"):
            ranks.call("work", [("",)] * 2)

ray_actors.PULSE_SECONDS, ray_actors.SILENT_SECONDS = 0.5, 3
(worker := ray_actors.RayActor(Rank, (), {{"num_cpus": 0}}, 3600)).restart()
assert worker.judge("slow") == "slow"
with pytest.raises(WorkerLostError, match="hung"):
    worker.judge(signal.SIGSTOP)
worker.close()
assert eventually(lambda: all(child.status() != "stopped" for child in psutil.Process().children(recursive=True)))
""")
