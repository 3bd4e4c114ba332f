"""How much of SOL-ExecBench and FlashInfer-Trace can be graded on `sim`?

    python -m benchmarks.problems audit PROBLEMS [--first] [--cache FILE] [--limit N] [--only ID ...] [--again]
    python -m benchmarks.problems solutions SOL_EXECBENCH
    python -m benchmarks.problems load FLASHINFER_TRACE

The first loads a folder of problems and audits every workload of each under `strict`, in a process of its own.
The second grades the Triton examples and the cheats in a checkout of NVIDIA/SOL-ExecBench, on all their workloads.
The third loads a FlashInfer-Trace tree.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.common import describe, positive, print_table, progress, share, spread
from kernelgym import Grader, Task, load_tasks
from kernelgym.config import GraderConfig
from kernelgym.devices.select import open_device
from kernelgym.runner.session import warm
from kernelgym.tasks.audit import Auditor
from kernelgym.tasks.workloads import at_workload, workloads_of

SECONDS, BYTES = 600, 12 * 2**30  # for one problem


def audit_one(task: Task, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    config, started = GraderConfig(device="sim"), time.process_time()
    audit = Auditor(config, 0, open_device(config)).under_strict(task)
    results.send({"usable": audit.usable, "why": "; ".join(audit.problems), "seconds": time.process_time() - started})


def audit_apart(task: Task) -> dict[str, Any]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=audit_one, args=(task, theirs))
    process.start()
    theirs.close()
    try:
        if ours.poll(SECONDS):
            return dict(ours.recv())
        return {"usable": False, "why": f"its audit took more than {SECONDS} s", "seconds": SECONDS}
    except EOFError:
        return {"usable": False, "why": "its audit's process died", "seconds": 0}
    finally:
        process.kill()
        process.join()


def audit(args: argparse.Namespace) -> None:
    tasks = load_tasks(args.checkout)
    print(f"Loaded {len(tasks)} of {len(list(args.checkout.rglob('definition.json')))} problems.")
    lines = args.cache.read_text().splitlines() if args.cache and args.cache.exists() else []
    found = {row["hash"]: row for row in map(json.loads, lines)}
    tasks = spread([task for task in tasks if not args.only or task.id in args.only], args.limit)
    tasks = [at_workload(task, workloads_of(task)[0]) for task in tasks] if args.first else tasks
    warm()
    for task in tasks:
        if task.hash not in found or (args.again and not found[task.hash]["usable"]):
            found[task.hash] = row = {"hash": task.hash, "id": task.id, **audit_apart(task)}
            progress(f"{task.id} {row['seconds']:.1f} s {row['why'] or 'usable'}")
            if args.cache:
                with args.cache.open("a") as cache:
                    print(json.dumps(row), file=cache)
    rows = [found[task.hash] for task in tasks]
    seconds = sorted(row["seconds"] for row in rows if row["usable"]) or [0]
    figures = [share(row["usable"] for row in rows), f"{statistics.median(seconds):.1f}", f"{seconds[-1]:.1f}"]
    print_table(["Usable on sim", "Median CPU seconds to audit one of those", "Most"], [figures])
    print(*(f"  {t.id} {t.name}: {r['why']}" for t, r in zip(tasks, rows, strict=True) if not r["usable"]), sep="\n")


def solutions(args: argparse.Namespace) -> None:
    examples = sorted(args.checkout.glob("examples/triton/*/solution*.json"))
    cheats = sorted(args.checkout.glob("tests/samples/rmsnorm/solution_hack*.json"))
    pairs = [(file.parent, file) for file in examples]
    pairs += [(args.checkout / "examples/triton/rmsnorm", file) for file in cheats]
    rows = []
    for protocol in "sol", "strict":
        with Grader(device="sim", protocol=protocol) as grader:
            for problem, file in pairs:
                verdict = grader.grade(load_tasks(problem)[0], file.read_text())
                rows.append([protocol, f"{problem.name}/{file.name}", describe(verdict)[:160]])
                progress(" ".join(rows[-1]))
    print_table(["Protocol", "Solution", "Verdict"], rows)


def load(args: argparse.Namespace) -> None:
    tasks, files = load_tasks(args.checkout), list(args.checkout.rglob("workloads/**/*.jsonl"))
    workloads = sum(len(workloads_of(task)) for task in tasks)
    print(f"Loaded {len(tasks)} of {len(files)} definitions that have workloads, with {workloads} workloads.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {command.__name__: command for command in (audit, solutions, load)}
    parser.add_argument("command", choices=commands)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cache", type=Path, help="keep each audit in this JSON Lines file, and reuse those there")
    parser.add_argument("--first", action="store_true", help="audit only each problem's first workload")
    parser.add_argument("--again", action="store_true", help="repeat the cached audits that found a problem unusable")
    parser.add_argument("--only", nargs="+", metavar="ID", help="audit only the problems with these ids")
    parser.add_argument("--limit", type=positive, metavar="N", help="audit only N problems, spread over the list")
    args = parser.parse_args()
    commands[args.command](args)


if __name__ == "__main__":
    main()
