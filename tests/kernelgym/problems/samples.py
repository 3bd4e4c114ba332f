"""A small problem with solutions, in the shapes of SOL-ExecBench's files."""

import json

from kernelgym import load_tasks

DEFINITION = {
    "name": "scaled_rows",
    "description": "Scales each row.",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 16},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "norm_weight": {"shape": ["width"], "dtype": "float32"},
        "gain": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "import torch\n\ndef run(x, norm_weight, gain):\n    return x * norm_weight * gain\n",
}
KERNEL = '''\
import triton
import triton.language as tl

# One program for each row.
@triton.jit
def scale(x, w, y, gain, width, BLOCK: tl.constexpr):
    """Scale a row.
    A second line."""
    at = tl.arange(0, BLOCK)
    place = tl.program_id(0) * width + at
    tl.store(y + place, tl.load(x + place, at < width) * tl.load(w + at, at < width) * gain, at < width)
'''
PASSING = """
def run(x, w, gain, y):
    scale[(len(x),)](x, w, y, gain, x.shape[1], triton.next_power_of_2(x.shape[1]))
"""
RETURNING = PASSING.replace(", y):", "):\n    y = x.new_empty(x.shape)") + "    return {'y': y}\n"


def workload(rows=3, gain=2.0, inputs=None, **fields):
    given = {"x": {"type": "random"}, "gain": {"type": "scalar", "value": gain}} | (inputs or {})
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": given} | fields


def write(folder, workloads=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(DEFINITION | changes, indent=1))
    (folder / "workload.jsonl").write_text("".join(json.dumps(line) + "\n" for line in workloads or [workload()]))
    return folder


def problem(folder, workloads=None, **changes):
    (task,) = load_tasks(write(folder, workloads, **changes))
    return task


def solution(files=None, **spec):
    files = files or {"main.py": KERNEL + PASSING}
    spec = {"languages": ["triton"], "entry_point": "main.py::run"} | spec
    sources = [{"path": path, "content": text} for path, text in files.items()]
    return json.dumps({"name": "mine", "spec": {k: v for k, v in spec.items() if v is not None}, "sources": sources})
