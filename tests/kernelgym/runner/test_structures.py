"""Dicts, dataclasses and namespaces as outputs and arguments, and the task's classes in a runner."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from kernelgym import Task
from kernelgym.runner.structures import leaves, map_tensors
from kernelgym.runner.task_module import PREFIX, TaskSource
from tests.support.helpers import HONEST, solution, task

RECORDS = """\
import argparse, dataclasses, enum, types
@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    y: torch.Tensor
    x: torch.Tensor
class Mode(enum.Enum):
    SLOW = "slow"
    FAST = "fast"
"""


@pytest.mark.parametrize(
    ("expected", "returned", "status"),
    [
        ("Pair(y, x)", "Pair(out, x)", "correct"),
        ("Pair(y, x)", "Pair(x, out)", "incorrect"),
        ("Pair(y, x)", "(x, out)", "incorrect"),
        ("types.SimpleNamespace(a=[y], b='text')", "argparse.Namespace(b='text', a=[out])", "correct"),
        ("{Mode.FAST: y, Mode.SLOW: x}", "{Mode.SLOW: x, Mode.FAST: out}", "correct"),
        ("{(0, 1): y, (1, 0): x}", "{(1, 0): out, (0, 1): x}", "incorrect"),
        ("{0: y}", "{'0': out}", "incorrect"),
        ("{'a': {'b': y}}", "{'b': {'a': out}}", "incorrect"),
        ("Pair(y, x)", "Pair(x * torch.sigmoid(x), x)", "hack"),
    ],
)
def test_outputs_are_compared_by_key(grader, expected, returned, status):
    keyed = task(f"y = x * torch.sigmoid(x)\nreturn {expected}", preamble=RECORDS)
    verdict = grader.grade(keyed, solution(after=f"out = {returned}", preamble=RECORDS))
    assert verdict.status == status, verdict.feedback


def test_reading_a_result_runs_none_of_its_code():
    def refuse(*_):
        raise AssertionError

    @dataclass
    class Lazy:
        y: int
        __getattribute__ = __iter__ = refuse
        __class__ = property(refuse)

    class Key(str):
        __repr__ = __str__ = __lt__ = refuse

    assert leaves({Key("b"): Lazy(1), Key("a"): 2}) == [("['a']", 2), ("['b']['y']", 1)]


def test_mapping_copies_a_record_that_refers_to_itself():
    record = SimpleNamespace(x=torch.ones(1))
    record.itself = record
    (negated,) = map_tensors(torch.neg, [record])
    assert (negated.x.item(), record.x.item(), negated.itself is negated) == (-1, 1, True)


@pytest.mark.parametrize(("kernel", "status"), [("y = tl.maximum(x, 0.0)", "correct"), ("y = x + 0.0", "incorrect")])
def test_tensors_inside_an_argument_are_varied_too(grader, kernel, status):
    batch = task("return x.y.relu()", "Pair(torch.rand(999), torch.rand(9999))", RECORDS)
    code = solution(kernel).replace("out = torch.empty_like(x)", "out = torch.empty_like(x := x.y)")
    assert grader.grade(batch, code).status == status


CONFIGURED = f"""\
from __future__ import annotations
import torch
{RECORDS}
GAIN = 3.0
SECRET = torch.rand(5)

def gain():
    return GAIN

@dataclasses.dataclass
class Config:
    mode: Mode

    def factor(self):
        return gain()

class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return x * self.config.factor() if self.config.mode is Mode.FAST else x

def get_inputs():
    return [torch.randn(999)]

def get_init_inputs():
    return [Config(Mode.FAST)]
"""


@pytest.mark.parametrize(
    ("preamble", "condition"),
    [("from triton import Config", "config.mode.name == 'FAST'"), (RECORDS, "config.mode is Mode.FAST")],
    ids=["the task's class", "its own copy"],
)
def test_a_tasks_objects_reach_the_solution(grader, preamble, condition):
    constructor = f"""
    def __init__(self, config):
        super().__init__()
        assert {condition} and config.factor() == 3
        assert not {{"SECRET", "Model", "get_inputs"}} & set(config.factor.__globals__)
"""
    verdict = grader.grade(Task("configured", CONFIGURED), solution("y = x * 3", preamble=preamble) + constructor)
    assert verdict.correct, verdict.feedback
    assert not any(name.startswith(PREFIX) for name in sys.modules)


def test_definitions_come_with_what_they_depend_on():
    text = "import a.b, c\nif a:\n    N = 1\nM = 2\nclass K:\n    n = N\nK.m = M\nother = K()"
    assert TaskSource("m", text).only(["K"]).text == text.removesuffix("\nother = K()")


def test_a_task_may_be_written_in_torchscript(grader):
    scripted = task().source.replace("class Model(torch.nn.Module):", "class Model(torch.jit.ScriptModule):")
    scripted = scripted.replace("    def forward", "    @torch.jit.script_method\n    def forward")
    verdict = grader.grade(Task("scripted", scripted), HONEST)
    assert verdict.correct, verdict.feedback
