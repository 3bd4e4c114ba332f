"""Kill a quickstart with SIGKILL at five moments, resume it after each, and compare it with one left alone."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.common import print_table
from tests.support.killing import kill_when, lines, timeless


def moments(run: Path) -> dict[str, Callable[[], bool]]:
    def logged(file: str, count: int) -> Callable[[], bool]:
        return lambda: (run / file).exists() and (run / file).read_bytes().count(b"\n") >= count

    return {
        "while demonstrations are graded": (run / "config.yaml").exists,
        "in the cold start": logged("sft-metrics.jsonl", 700),
        "while a checkpoint is written": (run / "checkpoints" / ".step-4.partial").exists,
        "between checkpoints": logged("metrics.jsonl", 11),
        "before the last evaluation ends": (run / "checkpoints" / "step-12").exists,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("alone", type=Path, help="a finished quickstart run")
    alone = parser.parse_args().alone
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder)
        arguments = ["train", str(alone / "config.yaml"), f"run.dir={run}", "--resume"]
        left = [[name, ", ".join(kill_when(moment, arguments)) or "none"] for name, moment in moments(run).items()]
        subprocess.run([sys.executable, "-m", "kernelgym", *arguments], check=True, stdout=subprocess.DEVNULL)
        same = {
            file: timeless(lines(run / file)) == timeless(lines(alone / file))
            for file in ("sft-metrics.jsonl", "metrics.jsonl")
        }
        for pattern in "episodes/*", "checkpoints/*/*.safetensors":
            ours, theirs = ([file.read_bytes() for file in sorted(one.glob(pattern))] for one in (run, alone))
            same[pattern] = ours == theirs
    print_table(["Killed", "Processes left"], left)
    print_table(["Stored", "As if left alone"], ([name, "yes" if equal else "NO"] for name, equal in same.items()))
    sys.exit(not all(same.values()) or any(processes != "none" for _, processes in left))


if __name__ == "__main__":
    main()
