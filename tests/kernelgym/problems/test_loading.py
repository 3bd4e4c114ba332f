import ast
import json

import pytest
import torch
from safetensors.torch import save_file

from kernelgym import UserError, load_tasks
from kernelgym.config import GraderConfig
from kernelgym.devices.select import open_device
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.problem_sizes import sizes_of
from kernelgym.tasks.problems import expressions
from kernelgym.tasks.workloads import at_workload, workloads_of
from tests.kernelgym.problems.samples import DEFINITION, problem, workload, write

CONFIG = GraderConfig(device="sim")
AXES, INPUTS = DEFINITION["axes"], DEFINITION["inputs"]


def inputs_of(task, place=0, shapes=None, randomise=False):
    sized = at_workload(task, workloads_of(task, shapes)[place])
    return Reference.under(CONFIG, sized, open_device(CONFIG), 0, randomise).inputs(0, "plain")


def test_each_workload_sets_its_axes_and_scalars(tmp_path):
    task = problem(tmp_path, [workload(3), workload(5, 0.5, tolerance={"required_match_ratio": 0.9})])
    assert [(w.id, w.tolerance) for w in workloads_of(task)] == [
        ("rows-3", {}),
        ("rows-5", {"required_matched_ratio": 0.9}),
    ]
    x, weight, gain = inputs_of(task, 1)
    assert (x.shape, gain) == ((5, 32), 0.5) and (weight == 1).all()
    assert inputs_of(task, randomise=True)[1].std() > 0.1
    assert inputs_of(task, shapes={"half": [4]})[0].shape == (3, 8)


def test_files_as_people_save_them_give_the_same_task(tmp_path):
    task = problem(tmp_path)
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").replace(b"\\n", b"\\r\\n"))
    assert load_tasks(tmp_path) == load_tasks(tmp_path / "definition.json") == [task]


def test_a_bad_problem_in_a_folder_is_skipped(tmp_path, caplog):
    (write(tmp_path / "L2" / "007_good") / "reference.py").write_text("")
    write(tmp_path / "L2" / "008_bad", [workload(axes={"rows": 1, "colums": 2})])
    assert [(task.level, task.id) for task in load_tasks(tmp_path)] == [(2, "7")]
    assert "008_bad" in caplog.text and "unknown axis 'colums'" in caplog.text


def test_a_flashinfer_tree_with_safetensors(tmp_path):
    stored = {"x": {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "values"}}
    files = {"definitions/op/a.json": DEFINITION, "definitions/op/b.json": DEFINITION}
    for path, record in (files | {"workloads/op/a.jsonl": {"workload": workload(inputs=stored)}}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(json.dumps(record))
    (task,) = load_tasks(tmp_path)
    with pytest.raises(TaskError, match=r"x\.safetensors, which is missing"):
        inputs_of(task)
    (tmp_path / "blob").mkdir()
    save_file({"values": torch.full((3, 32), 7.0)}, tmp_path / "blob" / "x.safetensors")
    x, weight, _ = inputs_of(task)
    assert (x == 7).all() and weight.std() > 0.1  # that harness has no rule for a norm's weight
    with pytest.raises(TaskError, match="the input 'x' must be"):
        inputs_of(task, shapes={"rows": [4]})


def test_custom_inputs_and_names_that_the_reference_has_taken(tmp_path):
    reference = """import torch
rows = 9
def get_inputs(axes, device):
    return {"x": torch.full((axes["rows"], 32), rows + 0.0), "norm_weight": torch.ones(32), "gain": axes["width"]}
def run(x, norm_weight, gain):
    return x
if __name__ == "__main__":
    get_inputs({}, "cpu")
"""
    custom = workload(inputs=dict.fromkeys(INPUTS, {"type": "custom"}))  # noqa: RUF024
    x, _, gain = inputs_of(problem(tmp_path, [custom], reference=reference, custom_inputs_entrypoint="get_inputs"))
    assert (x.shape, x[0, 0], gain) == ((3, 32), 9, 32)


def test_a_broken_constraint_and_a_missing_type_are_named(tmp_path):
    task = problem(tmp_path, constraints=["rows % 3 == 0", "x.shape[1] == width"])
    assert inputs_of(task, shapes={"rows": [6]})
    with pytest.raises(TaskError, match="'rows % 3 == 0' does not hold for rows=4"):
        inputs_of(task, shapes={"rows": [4]})
    with pytest.raises(TaskError, match="no type float3"):
        inputs_of(problem(tmp_path, inputs=INPUTS | {"x": {"shape": ["rows"], "dtype": "float3"}}))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float4_e2m1fn_x2", "int8", "bool"])
def test_narrow_types_are_drawn(tmp_path, dtype):
    reference = DEFINITION["reference"].replace("x * norm_weight * gain", "x.view(torch.uint8)")
    inputs = INPUTS | {"x": {"shape": ["rows", "width"], "dtype": dtype}}
    x = inputs_of(problem(tmp_path, inputs=inputs, reference=reference))[0]
    assert x.dtype is getattr(torch, dtype) and x.view(torch.uint8).any()


@pytest.mark.parametrize(
    "expression",
    ["open('f')", "half.real", "'a' * 9", "[1]", "9 ** 9 ** 9", "half / 0", "half / 5", "-1", "1+" * 400, "z"],
)
def test_an_axis_is_bounded_arithmetic(tmp_path, expression):
    with pytest.raises(UserError, match="width"):
        problem(tmp_path, axes=AXES | {"width": {"type": "expr", "expression": expression}})


def test_a_constraint_reads_only_shapes_and_values():
    assert expressions.holds("n == x[-1].item() and 1 < len(x) <= 2", {"n": 4, "x": torch.tensor([0, 4])})
    with pytest.raises(ValueError, match="is not a comparison"):
        expressions.parse("x.__class__ == 1", constraint=True)


def test_text_stays_in_its_comment(tmp_path):
    text = 'coding: utf-7 """\nimport os\r\x0cimport re\u2028\0\ud800{inputs}'
    task = problem(tmp_path, name="../a\n'", description=text)
    assert len(ast.parse(task.source.encode()).body) == len(ast.parse(problem(tmp_path).source).body)
    assert "/" not in task.name


def shrunk(tmp_path, half, body="", limit=2**18):
    reference = DEFINITION["reference"].replace("    return", f"{body}    return")
    axes = AXES | {"half": {"type": "const", "value": half}}
    task = problem(tmp_path, [workload(4096)], axes=axes, reference=reference)
    return sizes_of(MetaTask(task, CONFIG, 0), CONFIG, 0).shrunk(limit).input_shapes[0]


def test_const_axes_shrink_last_and_only_if_the_reference_allows(tmp_path):
    assert shrunk(tmp_path, 4096) == (32, 8192)
    assert shrunk(tmp_path, 2**24) == (4, 2**16)
    assert shrunk(tmp_path, 2**24, f"    width = {2**25}\n    x = x.view(-1, width)\n") == (4, 2**16)
    assert shrunk(tmp_path, 2**24, f"    gain = gain / {2**24}\n") == (4, 2**25)
    assert shrunk(tmp_path, 2**24, f"    assert x.shape[1] == {2**25}\n") == (4, 2**25)


def test_inputs_that_a_tool_has_sorted_are_refused(tmp_path):
    with pytest.raises(UserError, match="in the order of run's parameters: x, "):
        problem(tmp_path, inputs=dict(sorted(DEFINITION["inputs"].items())))
