"""What does the audit make of KernelBench, and of synthesised tasks?

    python -m benchmarks.audits kernelbench KERNELBENCH
    python -m benchmarks.audits synth [--count N]

The first audits Levels 1 to 3 of a checkout on `sim`, and looks for the tasks that are known to be weak. The second
synthesises tasks twice in separate processes, compares the two files, and audits one under another seed.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import positive, print_table, progress, share
from kernelgym import Task, load_tasks
from kernelgym.config import GraderConfig
from kernelgym.devices.select import open_device
from kernelgym.tasks.audit import Audit, Auditor

# By level and id, with a word that the audit must use of each.
KNOWN_WEAK = {
    **dict.fromkeys([(2, 23), (2, 80), (2, 83), (1, 23), (1, 37), (1, 39), (1, 53)], ("zeros",)),
    **dict.fromkeys([(1, 94), (1, 96), (1, 100)], ("constant", "half")),
    (1, 90): ("underflows",),
    (1, 19): ("copy",),
}


def audit_all(tasks: list[Task], seed: int) -> list[Audit]:
    auditor, audits = Auditor(config := GraderConfig(device="sim"), seed, open_device(config)), []
    for task in tasks:
        audits.append(auditor.audit(task))
        progress(f"{len(audits)}/{len(tasks)} {task.name}: {'; '.join(audits[-1].problems)}")
    return audits


def kernelbench(args: argparse.Namespace) -> None:
    tasks = load_tasks(f"{args.checkout}:level=1,2,3")
    audits = {(task.level, int(task.id or 0)): found for task, found in zip(tasks, audit_all(tasks, 0), strict=True)}
    levels = {level: [audit for (at, _), audit in audits.items() if at == level] for level in (1, 2, 3)}
    rows = (
        [str(level), share(audit.usable for audit in found), share(any(audit.passes.values()) for audit in found)]
        for level, found in levels.items()
    )
    print_table(["Level", "Usable on sim", "A shortcut passes some protocol"], rows)
    found = (any(word in " ".join(audits[key].problems) for word in words) for key, words in KNOWN_WEAK.items())
    print(f"\nKnown weak tasks found: {share(found)}\n\nUnusable:")
    print(*(f"  {level} {a.name}: {a.problems[0]}" for (level, _), a in audits.items() if not a.usable), sep="\n")


def synth(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("first.jsonl", "second.jsonl")]
        for file in files:
            command = ["kernelgym", "tasks", "synth", str(file), f"--count={args.count}", "grader.device=sim"]
            subprocess.run([sys.executable, "-m", *command], check=True)
        same, tasks = files[0].read_bytes() == files[1].read_bytes(), load_tasks(files[0])
    figures = {
        "Distinct sources": len({task.hash for task in tasks}),
        "Distinct sequences of operators": len({task.name for task in tasks}),
        "Usable under another seed": share(audit.usable for audit in audit_all(tasks, 1)),
        "The same in a second process": same,
    }
    print_table(["Figure", "Value"], ([name, str(value)] for name, value in figures.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_kernelbench, of_synth = commands.add_parser("kernelbench"), commands.add_parser("synth")
    of_kernelbench.add_argument("checkout", type=Path)
    of_kernelbench.set_defaults(run=kernelbench)
    of_synth.add_argument("--count", type=positive, default=1000, metavar="N")
    of_synth.set_defaults(run=synth)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
