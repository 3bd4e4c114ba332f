import ast
import os
import random
import re
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
import torch

from kernelgym import Task, load_tasks
from kernelgym.config import GraderConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import UserError
from kernelgym.grader.correctness.protocols import PROTOCOLS
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.correctness.trials import TrialSet
from kernelgym.runner.dispatch import OperatorWatch
from kernelgym.runner.operators import tensors_in
from kernelgym.tasks.similarity import DuplicateIndex, operators
from kernelgym.tasks.synth.catalogue import CATALOGUE
from kernelgym.tasks.synth.composition import Composition
from kernelgym.tasks.synth.generate import MAX_REJECTED, synthesise
from kernelgym.tasks.synth.scales import choose_constants
from tests.support.helpers import ROOT

pytestmark = pytest.mark.xdist_group("synth")


def take(count, seed=0, scale="cpu", usable=lambda task: True, avoid=()):
    return list(islice(synthesise(seed, scale, usable, avoid), count))


@pytest.fixture(scope="module")
def tasks():
    return take(600)


def run(source):
    """Run a task, and return its output and the number of elements in its largest tensor."""
    sizes, names = [], {}

    def watch(func, args, kwargs):
        result = func(*args, **kwargs)
        sizes.extend(tensor.numel() for tensor in tensors_in(result))
        return result

    with torch.random.fork_rng(), torch.no_grad(), OperatorWatch(watch):
        torch.manual_seed(0)
        exec(source, names)
        return names["Model"](*names["get_init_inputs"]()).eval()(*names["get_inputs"]()), max(sizes)


def steps(task):
    """Return the operators that a task's docstring names, as the catalogue spells them."""
    summary = " ".join(task.source.split('"""')[1].split())
    return re.sub(r"\dd\b", "{n}d", summary.removeprefix("Applies ").partition(" to x ")[0]).split(", then ")


def model(forward, init="pass", more=""):
    body = f"    def __init__(self):\n        {init}\n    def forward(self, x, y):\n        {forward}\n"
    return Task("theirs", f"{more}\nclass Model(nn.Module):\n{body}")


@pytest.mark.parametrize("operator", CATALOGUE, ids=lambda operator: operator.name)
def test_every_operator_runs_on_each_of_its_layouts(operator):
    for layout in operator.on:
        if layout.name != "REDUCED":
            composition = Composition(layout, [operator])
            constants = choose_constants(composition, "cpu", random.Random(0))
            output, largest = run(composition.source(constants))
            assert output.shape == tuple(eval(axis, constants) for axis in composition.steps[0].after.axes)
            assert output.std() > 0
            assert largest <= 2**16


def test_the_stream_uses_the_whole_catalogue(tasks):
    family = {operator.name: operator.family for operator in CATALOGUE}
    assert len(family) == len(CATALOGUE) >= 60
    assert {name for task in tasks for name in steps(task)} == set(family)
    assert {len(steps(task)) for task in tasks} == {1, 2, 3, 4, 5}
    having = Counter(name for task in tasks for name in {family[step] for step in steps(task)})
    assert min(having.values()) > len(tasks) / 10


def test_tasks_are_distinct_and_named_as_files(tasks):
    assert len({task.name for task in tasks}) == len({task.hash for task in tasks}) == len(tasks)
    assert all(re.fullmatch(r"[a-z0-9_]{3,120}", task.name) for task in tasks)


def test_no_operator_is_pointless_after_the_one_before(tasks):
    pairs = {pair for task in tasks for pair in zip(steps(task), steps(task)[1:], strict=False)}
    pointless = {("abs", "relu"), ("sigmoid", "relu"), ("layer_norm", "mean"), ("softmax", "sum"), ("shift", "softmax")}
    assert not pairs & pointless


def test_tasks_get_at_least_five_trials_under_strict(tasks):
    for task in tasks[:12]:
        reference = Reference(task, Sim(gpu_spec("h100")), 0, False, True)
        assert len(TrialSet(reference, PROTOCOLS["strict"], GraderConfig()).trials) >= 5


def test_cpu_tasks_are_small(tasks):
    assert max(run(task.source)[1] for task in tasks[:100]) <= 2**16


def test_gpu_tasks_are_large_and_shrink_by_their_constants():
    small = {"batch_size": 2, "features": 32, "channels": 16, "seq_len": 9, "length": 40}
    small |= {"depth": 10, "height": 11, "width": 12}
    for task in take(25, scale="gpu"):
        with torch.device("meta"):
            assert 2**22 <= run(task.source)[1] <= 2**30
        source = task.source
        for name, size in small.items():
            source = re.sub(rf"(?m)^(\w*{name}) = \d+$", rf"\1 = {size}", source)
        assert run(source)[1] < 2**21


def test_sizes_are_only_in_the_constants(tasks):
    for task in tasks:
        code = [node for node in ast.parse(task.source).body if not isinstance(node, ast.Assign)]
        numbers = [node.value for part in code for node in ast.walk(part) if isinstance(node, ast.Constant)]
        assert all(number <= 4 for number in numbers if isinstance(number, int)), task.source


def test_a_seed_gives_one_stream_in_any_process(tasks):
    assert take(20) == tasks[:20] != take(20, seed=1)
    script = (
        "from itertools import islice; from kernelgym.tasks.synth.generate import synthesise\n"
        "print(*(task.hash for task in islice(synthesise(0, 'cpu', bool), 50)))"
    )
    env = os.environ | {"PYTHONHASHSEED": "123"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env, text=True, timeout=60)
    assert printed.split() == [task.hash for task in tasks[:50]]


def test_avoided_tasks_are_left_out_before_the_audit(tasks):
    audited = []
    kept = take(30, usable=lambda task: audited.append(task) or "conv" not in task.name, avoid=tasks[:10])
    assert not set(audited) & set(tasks[:10])
    assert kept == [task for task in audited if "conv" not in task.name] != audited


def test_a_stream_that_finds_nothing_says_why():
    with pytest.raises(UserError, match=rf"no new task in {MAX_REJECTED} candidates: \d+ were unusable"):
        take(1, usable=lambda task: False)


BLOCK = "class Block(nn.Module):\n    def forward(self, x):\n        return x.relu()"


@pytest.mark.parametrize(
    "task",
    [
        model("return torch.relu(self.fc(x)) * 2", "self.fc = nn.Linear(4, 4)"),
        model("return torch.mul(F.relu(x @ self.weight.T), 1 / x.shape[1])"),
        model("x = torch.bmm(x.view(x.size(0) * 2, 1, -1), y).relu_(); x /= 3; return x"),
        model("return self.net(x) * self.k", "self.net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.ReLU())"),
        model("return self.net(x) * 2", "a = []; a.append(nn.Linear(4, 4)); a.append(Block()); self.net = a", BLOCK),
        model("return 2 * act(F.linear(x, self.w))", more="def act(x):\n    return x.relu()"),
        model("return self.act(x.mm(y)).div(2)", "self.act = F.relu"),
    ],
)
def test_spelling_does_not_matter(task):
    assert operators(task) == ("matmul", "relu", "scale")


@pytest.mark.parametrize(
    ("one", "other", "near"),
    [
        ("F.silu(x)", "x * torch.sigmoid(x)", True),
        ("F.silu(x)", "2 * torch.sigmoid(x)", False),
        ("F.mse_loss(x, y)", "torch.mean((x - y) ** 2)", True),
        ("F.conv2d(x, self.w).tanh()", "F.conv3d(x, self.w, stride=2).tanh().tanh()", True),
        ("x.amin(1)", "torch.min(x, dim=1)[0]", True),
        ("x.amin(1)", "torch.min(x, self.ceiling)", False),
        ("x.relu().sin().sum()", "x.relu().sin().tanh().sum()", True),
        ("x.relu().sin().sum()", "x.relu().tanh().sum()", False),
        ("x.relu().sum()", "x.relu().sin().sum()", False),
        ("x.relu().sin()", "x.sin().relu()", False),
    ],
)
def test_near_duplicates(one, other, near):
    one, other = model(f"return {one}"), model(f"return {other}")
    assert (DuplicateIndex([one]).nearest(other) is one) == (DuplicateIndex([other]).nearest(one) is other) == near


def test_reading_runs_no_code_and_survives_bad_tasks():
    assert operators(model("return self.forward(x).relu()", more="raise SystemExit")) == ("relu",)
    assert operators(Task("broken", "class Model(:")) == operators(Task("empty", "")) == ()
    assert all(operators(task) for task in load_tasks("builtin"))
