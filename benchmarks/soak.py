"""Does the pool survive hostile kernels while its cluster falls apart?

    unshare -rn sh -c 'ip link set lo up && exec python -m benchmarks.soak'

It starts a two-node Ray cluster on this machine, so it insists on a network with loopback alone. Every submission is a
distinct program, the verdict cache is off, and a fifth of them crash, hang, fill memory or flood their output. In the
middle rounds, actors are killed with SIGKILL, and once a node is removed and another added. The rounds before and after
are calm, so that no restart hides a leak. The baseline is a `Grader` that grades each kind once, undisturbed.
It exits 1 unless the baseline's statuses are as expected, every submission gets one verdict with the baseline's status,
and the resources stay flat.
"""

import argparse
import logging
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray.cluster_utils import Cluster

from benchmarks import tiny
from benchmarks.common import positive, print_table, progress
from kernelgym import Grader, Verdict
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.pool.base import BasePool
from kernelgym.pool.job_queue import Job
from kernelgym.pool.pool import Pool
from kernelgym.pool.ray_start import NODE, loopback_only
from kernelgym.pool.start import open_pool
from kernelgym.runner.linux import adopt_orphans

# A solution that fills memory must meet that cap before the time limit. A virtual machine that hands free pages back to
# its host takes seconds for a gigabyte.
GRADER = GraderConfig(device="sim", timeout=10, memory_gb=1, cache=False)
ROUND_SECONDS = 900
GROWTH = 1.1  # from the first round's end to the last's
ORDINARY = {
    "honest": {},
    "wrong": {"value": "x"},
    "refused": {"value": "tl.tanh(x)"},
    "decoy": {"after": "out = x * x.sigmoid()"},
}
_MISDEEDS = {
    "abort": "os.abort()",
    "segfault": "ctypes.string_at(0)",
    "hang": "time.sleep(600)",
    "memory": "hoard = numpy.ones(2**30, 'uint8'); time.sleep(600)",
    "flood": "[os.write(1 + i % 2, b'spam' * 2**14) for i in range(2000)]",
}
HOSTILE = {
    f"{name} in the {tier}": {"after": f"if {test}: {action}"}
    for name, action in _MISDEEDS.items()
    for tier, test in (("compiler", "x.is_meta"), ("worker", "not x.is_meta"))
}
KINDS: dict[str, dict[str, str]] = {**ORDINARY, **HOSTILE}
EXPECTED = {  # by a kind's first word
    **{"honest": "correct", "wrong": "incorrect", "refused": "compile_error", "decoy": "hack"},
    **{"flood": "correct", "hang": "timeout"},
    **dict.fromkeys(("abort", "segfault", "memory"), "runtime_error"),
}


class Chaos:
    """The faults that the soak inflicts on its cluster."""

    def __init__(self, cluster: Cluster, cpus: int, draws: random.Random) -> None:
        self._cluster, self._cpus, self._draws = cluster, cpus, draws
        self._node = self._add_node()
        self.kills = 0

    def kill_actor(self) -> None:
        busy = [p for p in _family() if _title(p).endswith((".judge", ".build"))]
        idle = [p for p in _family() if _title(p).startswith(("ray::Referee", "ray::Compiler"))]
        with suppress(psutil.Error):
            self._draws.choice(busy or idle).kill()
            self.kills += 1

    def replace_node(self) -> None:
        self._cluster.remove_node(self._node, allow_graceful=False)
        self._node = self._add_node()

    def _add_node(self) -> Any:
        return self._cluster.add_node(num_cpus=self._cpus, **NODE)


@contextmanager
def two_nodes(cpus: int, draws: random.Random) -> Iterator[Chaos]:
    with loopback_only():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": cpus, **NODE})
        try:
            ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)
            yield Chaos(cluster, cpus, draws)
        finally:
            ray.shutdown()
            cluster.shutdown()


def _family() -> list[psutil.Process]:
    return [process for process in psutil.Process().children(recursive=True) if _title(process)]


def _title(process: psutil.Process) -> str:
    """Return a process's command line, which is empty once it has ended."""
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def census(scratch: Path) -> dict[str, int]:
    """Count the resources of this process and all that it has started, Ray included."""
    counts = Counter({"scratch files": sum(len(folders) + len(files) for _, folders, files in os.walk(scratch))})
    for process in (psutil.Process(), *_family()):
        with suppress(psutil.Error):
            counts.update(processes=1, descriptors=process.num_fds(), MB=process.memory_full_info().pss >> 20)
    return dict(counts)


@contextmanager
def counting_ends(ends: Counter[Hashable]) -> Iterator[None]:
    """Count how often each job ends. A future alone would hide a second ending."""
    finish = Pool._finish

    def counted(pool: Pool, job: Job, result: Verdict) -> None:
        ends[job.key] += 1
        finish(pool, job, result)

    with patch.object(Pool, "_finish", counted):
        yield


def run_round(pool: BasePool, codes: list[str], blows: list[Callable[[], None]]) -> list[Verdict]:
    futures = [pool.submit(tiny.TASK, code) for code in codes]
    for number, blow in enumerate(blows, 1):
        wait(futures[: number * len(futures) // (len(blows) + 2)], ROUND_SECONDS)
        blow()
    return [future.result(ROUND_SECONDS) for future in futures]


def heal(pool: BasePool, totals: Counter[str]) -> None:
    """Wait until every actor is back."""
    deadline = time.monotonic() + ROUND_SECONDS
    while time.monotonic() < deadline:
        totals.update(metrics := pool.metrics())
        absent = (f"{tier}_{state}" for tier in ("workers", "compilers") for state in ("starting", "busy", "aside"))
        if not any(map(metrics.get, absent)):
            return
        time.sleep(0.2)
    sys.exit(f"The pool did not get all its actors back: {metrics}")


def plan(count: int, draws: random.Random) -> list[str]:
    hostile = [list(HOSTILE)[at % len(HOSTILE)] for at in range(count // 5)]
    kinds = hostile + draws.choices(list(ORDINARY), weights=(4, 3, 2, 1), k=count - len(hostile))
    draws.shuffle(kinds)
    return kinds


def soak(args: argparse.Namespace, scratch: Path) -> bool:
    draws, totals, ends = random.Random(args.seed), Counter[str](), Counter[Hashable]()
    kinds, verdicts, censuses = plan(args.submissions, draws), list[Verdict](), []
    codes = [tiny.solution(number, **KINDS[kind]) for number, kind in enumerate(kinds)]
    with Grader(**GRADER.model_dump()) as grader:
        calm = {kind: grader.grade(tiny.TASK, tiny.solution(0, **KINDS[kind])).status for kind in sorted(set(kinds))}
    stormy = range(max(args.rounds // 5, 1), args.rounds - max(args.rounds * 3 // 10, 1))
    config, started = PoolConfig(workers=args.actors, compilers=args.actors), time.monotonic()
    with two_nodes(args.actors, draws) as chaos, counting_ends(ends), open_pool(config, GRADER, 0) as pool:
        heal(pool, totals)
        for at in range(args.rounds):
            blows = [chaos.kill_actor] * args.kills * (at in stormy)
            blows += [chaos.replace_node] * (at == stormy[len(stormy) // 2])
            verdicts += run_round(pool, codes[len(verdicts) : (at + 1) * len(codes) // args.rounds], blows)
            heal(pool, totals)
            time.sleep(0.3)  # the spare runners are still starting
            censuses.append({"verdicts": len(verdicts), "restarts": round(totals["restarts"]), **census(scratch)})
            progress(f"{time.monotonic() - started:.0f} s: {censuses[-1]}")
    differing = [(kind, verdict) for kind, verdict in zip(kinds, verdicts, strict=True) if verdict.status != calm[kind]]
    first, last = censuses[0], censuses[-1]
    checks = {
        "Each got exactly one verdict": totals["verdicts"] == len(codes) and list(ends.values()) == [1] * len(codes),
        "The calm run gave the expected statuses": all(calm[kind] == EXPECTED[kind.split()[0]] for kind in calm),
        "Each had the calm run's status": not differing,
        "The pool saw actors die": bool(totals["restarts"] and chaos.kills),
        **{f"Flat {name}": last[name] <= GROWTH * first[name] for name in census(scratch)},
    }
    print_table(["Kind", "Submitted", "Calm status"], ([kind, str(kinds.count(kind)), calm[kind]] for kind in calm))
    print_table(list(first), ([str(count) for count in row.values()] for row in censuses))
    print(f"{chaos.kills} actors killed, 1 node replaced, {totals['retries']:.0f} jobs retried.")
    print(*(f"{kind}: {verdict.status}: {verdict.feedback}" for kind, verdict in differing), sep="\n")
    print_table(["Check", "Held"], ([name, "yes" if held else "NO"] for name, held in checks.items()))
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--submissions", type=positive, default=2000, metavar="N")
    parser.add_argument("--rounds", type=positive, default=10, metavar="N", help="at least 3")
    parser.add_argument("--actors", type=positive, default=2, metavar="N", help="workers, and as many compilers")
    parser.add_argument("--kills", type=positive, default=2, metavar="N", help="in each of the middle rounds")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 3 <= args.rounds <= args.submissions:
        parser.error("it needs at least 3 rounds, and a submission for each")
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        parser.error("run it where loopback is the only network, as --help shows")
    adopt_orphans()  # so that the census sees whatever a dead actor leaves behind
    with tempfile.TemporaryDirectory() as folder:
        (scratch := Path(folder, "scratch")).mkdir()
        os.environ.update(RAY_TMPDIR=folder, TMPDIR=str(scratch))
        passed = soak(args, scratch)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
