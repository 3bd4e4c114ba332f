"""Train on a Ray cluster of pretend machines, with tokens on, and exit with 0 only if every check holds.

The hosts are network namespaces with no route out, and the ranks talk over gloo. Two hosts train, and a third joins
late to run a real vLLM server and a grader. In a second run the server is killed, and then a host that trains loses its
power. It must end as the first did. This needs `unshare`, `nsenter`, `ip`, `strace` and user namespaces.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.common import TESTS, print_table, progress
from benchmarks.hosts import INSIDE, Host, Job, Network, rerun_in_private_network

Check = tuple[str, bool, str]  # what must hold, whether it does, and what was seen
STEPS = 3
TASKS = "tasks.source=chains:name=relu_sigmoid,abs_relu_shift,square_neg_sigmoid,relu_sin_neg,neg_relu"
RUN = [TASKS, "tasks.holdout=0", "env.max_turns=2", "train.tasks_per_step=2", "train.episodes_per_task=4"]
RUN += [f"train.steps={STEPS}", "train.save_every=1", "algorithm.entropy=0.01"]  # so that every step has a gradient
SERVER, RANK = "vllm.entrypoints", "ray::RankActor"


class Cluster:
    """A head and its nodes, started with the commands that the manual gives."""

    def __init__(self, folder: Path, policy: Path | None, vllm: str) -> None:
        self.folder, self.network, self._vllm = folder, Network(folder), vllm
        self.head = self.network.add()
        self.head.start("token", Path(sys.executable).with_name("ray"), "get-auth-token", "--generate").finish()
        self._address = f"{self.head.address}:6379"
        self._start_node(self.head, 1, "--head").wait_until("This node is running")
        self.trainer = self.join(cores=1)
        self.policy = policy or folder / "cold-start" / "checkpoints" / "step-0"
        self.settings = [f"pool.address={self._address}", "train.nodes=2", "train.parallel=fsdp"]

    def join(self, cores: int) -> Host:
        self._start_node(host := self.network.add(), cores, f"--address={self._address}")
        return host

    def kernelgym(self, name: str, *arguments: object, **environment: str) -> Job:
        return self.head.start(name, "-m", "kernelgym", *arguments, *self.settings, **environment)

    def train(self, name: str) -> tuple[Job, Host]:
        """Start a run, and give it a host for its server and its grader once it waits for one."""
        vllm = "policy.engine=vllm", f"policy.vllm.python={self._vllm}", "policy.vllm.args=[--enforce-eager]"
        start = f"policy.model={self.policy}", "sft.data=null", f"run.dir={self.folder / name}"
        job = self.kernelgym(name, "train", "quickstart", *RUN, *vllm, *start)
        job.wait_until("room for a vLLM server")
        return job, self.join(cores=2)

    def _start_node(self, host: Host, cores: int, place: str) -> Job:
        options = f"--node-ip-address={host.address}", f"--num-cpus={cores}", f"--object-store-memory={2**27}"
        return host.start(f"node-{host.address}", "-m", "kernelgym", "node", place, *options)


def cold_start(cluster: Cluster) -> Iterator[Check]:
    sft = "sft.demonstrations=1200", "sft.batch_size=4", "sft.learning_rate=2e-3", "sft.optimiser=adamw"
    folder = cluster.folder / "cold-start"
    cluster.kernelgym("cold-start", "sft", "quickstart", *RUN, *sft, "pool.workers=1", f"run.dir={folder}").finish()
    first, *_, last = (line["sft/loss"] for line in _lines(folder / "sft-metrics.jsonl"))
    yield "A cold start learns on two hosts", last < first / 10, f"loss {first:.2f} to {last:.2f}"


def updates(cluster: Cluster) -> Iterator[Check]:
    folder, model = cluster.folder / "updates", f"policy.model={cluster.policy}"
    arguments = folder, cluster.network.local, *cluster.settings, model
    cluster.head.start("updates", "-m", "benchmarks.cluster_update", *arguments).finish()
    results = json.loads((folder / "results.json").read_text())
    for parallel in "ddp", "fsdp":
        figures, weights = results[parallel]["figures"], results[parallel]["weights"]
        seen = f"loss and norm within {figures:.0e}, weights within {weights:.0e} of a step"
        yield f"Two hosts give one process's updates, under {parallel}", figures < 1e-3 and weights < 0.1, seen
    refusal = results["refusal"]
    yield "A folder that is not shared is refused", cluster.trainer.address in refusal, refusal.partition(",")[0]


def wrong_token(cluster: Cluster) -> Iterator[Check]:
    arguments = "train", "quickstart", f"run.dir={cluster.folder / 'stranger'}"
    output = cluster.kernelgym("stranger", *arguments, RAY_AUTH_TOKEN="not the cluster's").finish(expected=2)
    yield "Another token is refused", "needs its token" in output, output.strip().splitlines()[-1].partition(". ")[0]


def left_alone(cluster: Cluster) -> Iterator[Check]:
    job, third = cluster.train("alone")
    job.wait_until(f"RL 1/{STEPS}")
    roles = [
        [len(host.processes(words)) for words in (RANK, SERVER, "ray::DeviceWorker")]
        for host in (cluster.head, cluster.trainer, third)
    ]
    addresses = {address for server in third.processes(SERVER) for address in third.listening(server)}
    job.finish()
    third.shut_down()
    yield "Two hosts train, and a late one serves and grades", roles == [[1, 0, 0], [1, 0, 0], [0, 1, 1]], str(roles)
    yield "vLLM's routes are on loopback alone", addresses == {"127.0.0.1"}, ", ".join(addresses)
    yield _took_its_steps(cluster.folder / "alone")


def _took_its_steps(run: Path) -> Check:
    steps = _lines(run / "metrics.jsonl")[1:]
    gap, seconds = max(step["train/logprob_gap"] for step in steps), sum(step["pool/device_seconds"] for step in steps)
    sound = all(step["train/grad_norm"] > 0 and not step["train/infra_error"] for step in steps)
    seen = f"sampler and trainer within {gap:.0e}, and {seconds:.0f} s of grading"
    return f"The run takes {STEPS} steps", len(steps) == STEPS and sound and gap < 1e-4 and seconds > 0, seen


def with_faults(cluster: Cluster) -> Iterator[Check]:
    (job, third), run = cluster.train("faults"), cluster.folder / "faults"
    job.wait_until(lambda: (run / "metrics.jsonl").exists())  # step 0 is logged, and step 1's episodes begin
    third.processes(SERVER)[0].kill()
    job.wait_until(f"RL 2/{STEPS}")
    replaced = "will be replaced" in job.output and "Starting again" not in job.output
    cluster.trainer.lose_power()
    lost = time.monotonic()
    job.wait_until("Starting again")
    found = time.monotonic() - lost
    cluster.trainer = cluster.join(cores=1)
    job.finish()
    ours, theirs = (_outcome(cluster.folder / name) for name in ("faults", "alone"))
    kept = replaced and ours["episodes"] == theirs["episodes"]
    yield "A killed server is replaced, and loses no episode", kept, f"{len(ours['episodes'])} episodes"
    same = (ours["losses"], ours["weights"]) == (theirs["losses"], theirs["weights"])
    yield "After a lost host, losses and weights are the same", same, f"the loss was found in {found:.0f} s"


def contacts(cluster: Cluster) -> Iterator[Check]:
    outside = sorted(cluster.network.contacted())
    yield "No other host was tried, but for name lookups", not outside, ", ".join(outside)


def _outcome(run: Path) -> dict[str, Any]:
    episodes = [episode for file in sorted(run.glob("episodes/*")) for episode in _lines(file)]
    return {
        "episodes": [[(turn["reply_ids"], turn["score"]) for turn in episode["turns"]] for episode in episodes],
        "losses": [(line["train/loss"], line["train/grad_norm"]) for line in _lines(run / "metrics.jsonl")[1:]],
        "weights": (run / "checkpoints" / f"step-{STEPS}" / "model.safetensors").read_bytes(),
    }


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _find_vllm() -> str:
    if given := os.environ.get("VLLM_PYTHON") or (find_spec("vllm") and sys.executable):
        return str(Path(given).absolute())
    subprocess.run(["make", "--silent", ".venv-vllm/installed"], cwd=TESTS.parent, check=True)
    return str(TESTS.parent / ".venv-vllm" / "bin" / "python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--short", action="store_true", help="leave out the wrong token and the run with faults")
    parser.add_argument("--policy", type=Path, help="a tiny policy's checkpoint, in place of a cold start")
    args = parser.parse_args()
    if INSIDE not in os.environ:
        os.environ.update(VLLM_PYTHON=_find_vllm(), CUDA_VISIBLE_DEVICES="")
        rerun_in_private_network()
    folder = Path(tempfile.mkdtemp(prefix="kg", dir="/tmp"))  # Ray's sockets need a short path
    progress(f"The logs are in {folder}, which is kept if a check fails.")
    cluster, checks = Cluster(folder, args.policy and args.policy.absolute(), os.environ["VLLM_PYTHON"]), list[Check]()
    parts = [cold_start] * (not args.policy) + [updates, left_alone] + [wrong_token, with_faults] * (not args.short)
    for part in *parts, contacts:
        started = time.monotonic()
        checks += part(cluster)
        progress(f"{part.__name__}: {time.monotonic() - started:.0f} s")
    print_table(["Check", "Holds", "Seen"], ([what, "yes" if holds else "NO", seen] for what, holds, seen in checks))
    if not all(holds for _, holds, _ in checks):
        sys.exit(1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
