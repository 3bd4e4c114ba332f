"""Pools on a real Ray. Each script runs in a network namespace that has only loopback."""

import shutil

import psutil
import pytest
import torch

from tests.support.helpers import eventually
from tests.support.network import in_private_network

pytestmark = pytest.mark.slow
SHARES_RAY = pytest.mark.xdist_group("killed_driver")


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_a_short_soak_on_two_nodes():
    arguments = "--submissions 50 --rounds 3 --actors 1 --kills 1".split()  # noqa: SIM905
    in_private_network(f"import sys, benchmarks.soak; sys.argv[1:] = {arguments}; benchmarks.soak.main()")


@pytest.fixture(scope="module")
def killed_driver(tmp_path_factory):
    """The folder of a driver that starts its own Ray among a user's modules, grades, and is killed during a job."""
    folder = tmp_path_factory.mktemp("driver")
    for name in ("rewards.py", "trainers.py", "data/__init__.py", "configs/__init__.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("raise SystemExit('this must not run')")
    script = """
sys.path.remove("")  # as under the kernelgym command
os.chdir(os.environ["TMPDIR"])
with open_pool(PoolConfig(workers=1), SIM, 0) as pool:
    verdict = pool.submit(SWISH, HONEST).result()
    Path("verdict").write_text(f"{verdict.status}: {verdict.feedback}")
    pool.submit(SWISH, solution(preamble="open('begun', 'w'); time.sleep(3600)"))
    assert eventually(lambda: list(Path().glob("kernelgym-*/*/begun")), 200), verdict.feedback
    family = psutil.Process().children(recursive=True)
    listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
    assert listening and all(ip.endswith("127.0.0.1") or ip == "::1" for ip in listening), listening
    Path("family").write_text(" ".join(str(process.pid) for process in family))
    os.kill(os.getpid(), 9)
"""
    strace = "strace", "-DDDfqq", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", folder / "calls"
    watch = strace if shutil.which("strace") else ()
    in_private_network(script, "env", f"TMPDIR={folder}", "RAY_TMPDIR=/tmp", *watch, expected=-9)
    return folder


@SHARES_RAY
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_our_ray_contacts_no_other_host_and_ends_with_a_killed_driver(killed_driver):
    family = (killed_driver / "family").read_text().split()
    assert eventually(lambda: not any(map(is_running, family)) and not list(killed_driver.glob("kernelgym-*")))
    calls = [line for line in (killed_driver / "calls").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert calls
    assert [call for call in calls if "127.0.0.1" not in call and '"::1"' not in call] == []


@SHARES_RAY
def test_a_users_modules_in_the_working_folder_do_not_reach_the_actors(killed_driver):
    assert (killed_driver / "verdict").read_text().startswith("correct: ")


def test_workers_join_with_a_node_and_its_loss_is_not_a_solutions_doing():
    in_private_network("""
import threading, pytest
from benchmarks.soak import Cluster, NODE, loopback_only
from kernelgym.grader.blame import WorkerLostError
from kernelgym.pool.ray_actors import RayActor

class Mortal:
    def judge(self, seconds):
        time.sleep(seconds)
        os.abort()

def is_blamed(seconds, meanwhile):
    restart(actor := RayActor(Mortal, (), {"resources": {"guest": 1}}, 300))
    threading.Timer(0.2, meanwhile).start()
    with pytest.raises(WorkerLostError) as loss:
        actor.judge(seconds)
    return loss.value.killed

restart, RayActor.restart = RayActor.restart, lambda _: time.sleep(600)  # the soak tests real workers
with loopback_only():
    cluster = Cluster(initialize_head=True, connect=True, head_node_args={"num_cpus": 1, **NODE})
    try:
        pool = open_pool(PoolConfig(), SIM, 0)
        assert pool.metrics()["workers_starting"] == 1
        node = cluster.add_node(num_cpus=2, **NODE | {"resources": {"TPU": 0, "guest": 1}})
        assert eventually(lambda: pool.metrics()["workers_starting"] == 3)
        assert is_blamed(0, lambda: None)
        assert not is_blamed(600, lambda: cluster.remove_node(node, allow_graceful=False))
    finally:
        ray.shutdown()
        cluster.shutdown()
""")


def test_joining_a_cluster_gives_each_actor_one_gpu():
    # The GPUs are made up, so the actors cannot start. What matters is what they ask for, and whose fault that is.
    in_private_network(
        f"""
import subprocess, sys, kernelgym.pool.supervisor
kernelgym.pool.supervisor.START_TRIES = 1
head = subprocess.Popen([sys.executable, "-c", '''
import ray, sys
from kernelgym.pool.ray_start import start_local_ray
start_local_ray([0, 1])
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
'''], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
try:
    address = head.stdout.readline().strip()
    with open_pool(PoolConfig(address=address, workers=1), SIM, 0) as pool:
        assert pool.submit(SWISH, "").result().checked_size == "full"
    if {not torch.cuda.is_available()}:
        with open_pool(PoolConfig(address=address, compilers=0), GraderConfig(), 0) as pool:
            assert pool.metrics()["workers_starting"] == 2
            assert eventually(lambda: not ray.available_resources().get("GPU"))
            assert pool.submit(SWISH, HONEST).result().status == "infra_error"
            assert pool.metrics()["workers_aside"] == 2
finally:
    ray.shutdown()
    head.communicate()
""",
        "env",
        "RAY_AUTH_MODE=disabled",
    )


def test_tools_and_rules_reach_an_actor_that_has_another_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text("def rule(evidence):\n    return 'no' if len(evidence.traces) > 3 else 1 / 0\n")
    in_private_network(f"""
import pytest
from kernelgym.pool.ray_start import start_local_ray
from rewards.plugins import PluginError
sys.path[0] = os.getcwd()
start_local_ray([])
os.chdir({str(tmp_path)!r})
with open_pool(PoolConfig(workers=1), GraderConfig(device="sim", rules=["mine:rule"]), 0) as pool:
    result = pool.run_tool(SWISH, "script", script="print(6 * 7)").result()
    assert (result.text, result.seconds > 0) == ("42", True), result
    with pytest.raises(PluginError, match=r"^grader.rules .*mine.py, line 2"):
        pool.run_tool(SWISH, "check", HONEST).result()
    assert [flag.rule for flag in pool.submit(SWISH, HONEST).result().flags] == ["rule"]
    assert pool.metrics()["restarts"] == 0
""")
