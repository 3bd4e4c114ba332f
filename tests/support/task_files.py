"""Task files and data sets for the tests."""

import json

import pyarrow
import pyarrow.parquet

from tests.support.helpers import task

CHAT = [{"role": "system", "content": "Sois précis."}, {"role": "user", "content": "Speed this up.\nNow."}]
PROMPT = tuple((message["role"], message["content"]) for message in CHAT)


def code(number):
    """Return a task's source that differs for each number, and that exits if it is run."""
    source = task(f"return torch.relu(x).cumsum(0) + {number}", preamble="raise SystemExit('loading ran this')").source
    return f"{source}\nNet = Model\n"


def bench_row(number, level=1):
    """Return a row with KernelBench's columns."""
    return {"code": code(f"{level}.{number}"), "level": level, "name": f"{number}_Op", "problem_id": number}


def rl_row(number, **extra_info):
    """Return a row with Dr. Kernel's columns."""
    return {
        "data_source": "ours",
        "prompt": CHAT,
        "reward_model": {"style": "rule", "ground_truth": code(number)},
        "extra_info": {"entry_point": "Net", "uuid": f"u{number}", **extra_info},
    }


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text(json.dumps(rows, indent=2) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


def write_checkout(root):
    """Write a KernelBench checkout with five tasks, and two Python files that are no tasks."""
    tasks = ["level1/10_Conv2d", "level1/2_ReLU", "level1/19_Tanh", "level2/2_Conv_ReLU", "level10/1_Net"]
    for number, name in enumerate([*(f"KernelBench/{name}" for name in tasks), "setup", "results/level1/7_kernel"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / f"{name}.py").write_text(code(number))
    return root
