"""How long does a large data set take to load?

    python -m benchmarks.loading                # 72,000 rows, as many as Dr. Kernel's RL data
    python -m benchmarks.loading --rows 5000    # a sample

It writes rows in that data's shape (a source of 1.5 KB, a prompt of 4 KB, no name) to a temporary folder, and times
`load_tasks` beside a bare read of the same file into Python objects. Each time is the best of the repeats.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Sized
from pathlib import Path

import pyarrow
import pyarrow.parquet

from benchmarks.common import positive, print_table
from kernelgym import load_tasks
from kernelgym.envs.prompts import Prompts


def write_files(count: int, parquet: Path, jsonl: Path) -> None:
    tasks, prompts = load_tasks("builtin"), Prompts()
    asked = list(map(prompts.for_task, tasks))
    rows = []
    for number in range(count):
        filler = f"# This line makes row {number} unlike the others, and as long as a real one.\n" * 60
        source, prompt = tasks[number % len(tasks)].source, asked[number % len(tasks)]
        rows.append(
            {
                "data_source": "generated",
                "prompt": [{"role": "user", "content": filler[: max(0, 4000 - len(prompt))] + prompt}],
                "reward_model": {"style": "rule", "ground_truth": (source + filler)[: max(1500, len(source) + 40)]},
                "extra_info": {"entry_point": "Model", "uuid": f"generated_{number}"},
            }
        )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    with jsonl.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def bare_parquet(path: Path) -> Sized:
    return list(pyarrow.parquet.read_table(path).to_pylist())


def bare_jsonl(path: Path) -> Sized:
    with path.open() as file:
        return list(map(json.loads, file))


def seconds(read: Callable[[Path], Sized], path: Path, count: int) -> float:
    started = time.perf_counter()
    if len(read(path)) != count:
        raise ValueError(f"{read.__name__} did not read all {count} rows of {path}.")
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=positive, default=72_000, metavar="N", help="rows to write (default: 72000)")
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="times to read each (default: 3)")
    args = parser.parse_args()

    table = []
    with tempfile.TemporaryDirectory() as folder:
        parquet, jsonl = Path(folder, "tasks.parquet"), Path(folder, "tasks.jsonl")
        write_files(args.rows, parquet, jsonl)
        for name, path, read in (("Parquet", parquet, bare_parquet), ("JSON Lines", jsonl, bare_jsonl)):
            # Taking turns spreads a busy machine's noise over both.
            pairs = [[seconds(reader, path, args.rows) for reader in (load_tasks, read)] for _ in range(args.repeats)]
            ours, bare = map(min, zip(*pairs, strict=True))
            table.append((name, f"{args.rows:,}", f"{ours:.1f} s", f"{bare:.1f} s", f"{ours / bare:.1f}"))
    print_table(("Format", "Rows", "`load_tasks`", "Bare read", "Ratio"), table)


if __name__ == "__main__":
    main()
