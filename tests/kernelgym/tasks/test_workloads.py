import pytest

from kernelgym import Task, UserError
from kernelgym.config import GradingConfig, load_config
from kernelgym.errors import TaskError
from kernelgym.tasks.workloads import at_workload, without_list, workloads_of

SOURCE = '"""Größen"""\nbatch, length = 2, 4 * 8  # per step\nwidth: int = 3\ntotal = batch * length\n'


def constants(task):
    exec(task.source, names := {})
    return names["batch"], names["length"], names["width"], names["total"]


def test_shapes_combine_and_derived_constants_follow():
    task = Task("t", SOURCE + "WORKLOADS = [{'width': 9}]")
    specs = workloads_of(task, {"batch": [1, 5], "length": [7, 100]})
    assert [constants(at_workload(task, spec)) for spec in specs] == [
        (1, 7, 3, 7),
        (1, 100, 3, 100),
        (5, 7, 3, 35),
        (5, 100, 3, 500),
    ]


def test_a_tasks_own_list_is_left_out_of_its_workloads_and_of_prompts():
    task = Task("t", SOURCE + "WORKLOADS = [\n  {'width': 9},\n  {'axes': {'batch': 8}, 'weight': 2},\n]\n")
    first, second = workloads_of(task)
    assert (constants(at_workload(task, first)), second.weight) == ((2, 32, 9, 64), 2)
    assert workloads_of(at_workload(task, first)) == []
    assert without_list(task.source) == SOURCE


@pytest.mark.parametrize(
    ("listed", "named"),
    [
        ("[{'lenght': 1}]", "Did you mean 'length'?"),
        ("[{'length': n} for n in (1, 2)]", "a list of literal dicts"),
        ("[{'length': 1}]\nWORKLOADS += [{'length': 2}]", "must be assigned once"),
        ("[{'length': 1, 'weight': 2}]", 'as {"axes": {...}, "weight": ...}'),
        ("[{'axes': {}, 'weight': 0}]", "WORKLOADS[0] has a bad 'weight'"),
    ],
)
def test_a_bad_list_is_named(listed, named):
    with pytest.raises(TaskError) as raised:
        workloads_of(Task("t", f"{SOURCE}WORKLOADS = {listed}"))
    assert named in str(raised.value)


@pytest.mark.parametrize("sizes", ["[]", "[0]", "[1.5]", "[true]", "[two]"])
def test_bad_sizes_are_refused_in_the_config(sizes):
    with pytest.raises(UserError, match="length must be a list of positive whole numbers"):
        load_config(GradingConfig, overrides=[f"grader.shapes.length={sizes}"])


def test_one_name_of_a_chained_assignment_is_set_alone():
    task = Task("t", "batch = length = width = 64  # square\ntotal = batch * length\n")
    (spec,) = workloads_of(task, {"batch": [8], "length": [2]})
    assert constants(at_workload(task, spec)) == (8, 2, 64, 16)
