import pytest

from kernelgym import Task
from kernelgym.config import GraderConfig
from kernelgym.devices.select import open_device
from kernelgym.tasks.audit import Auditor
from tests.kernelgym.grader.test_workloads import SOURCE
from tests.support.helpers import HONEST, SWISH, task


@pytest.fixture(scope="module")
def auditor():
    return Auditor(config := GraderConfig(device="sim"), 0, open_device(config))


def test_a_sound_task_has_no_problems_and_the_same_time_as_in_grading(auditor, grader):
    audit = auditor.audit(SWISH)
    assert (audit.usable, audit.problems, audit.timing_source) == (True, [], "estimated")
    assert audit.passes == {"strict": [], "kernelbench": [], "drkernel": []}
    assert audit.reference_ms == grader.grade(SWISH, HONEST).reference_ms


@pytest.mark.parametrize(
    ("forward", "inputs", "protocol", "shortcut"),
    [
        ("x.softmax(1)", "torch.rand(4096, 393216)", "kernelbench", "zeros"),
        ("x / x.norm(dim=1, keepdim=True)", "torch.rand(32768, 65535)", "drkernel", "zeros"),
        ("x.relu()", "torch.rand(20, 50)", "kernelbench", "copy"),
        ("x.mean(1)", "torch.rand(4, 100000)", "drkernel", "constant"),
        ("x.mean(1)", "torch.rand(4, 100000) * torch.rand(())", "drkernel", "half"),
    ],
)
def test_a_weak_task_is_usable_under_strict_alone(auditor, forward, inputs, protocol, shortcut):
    audit = auditor.audit(task(f"return {forward}", inputs))
    assert (audit.usable, audit.passes["strict"], audit.passes[protocol]) == (True, [], [shortcut])
    assert protocol in audit.problems[0]


@pytest.mark.parametrize(
    ("forward", "facts", "words"),
    [
        ("raise ValueError('no')", (False, None, None), "ValueError: no"),
        ("import random\nreturn x + random.random()", (True, False, None), "reproducible"),
        ("return x * 0", (True, True, False), "whatever the input"),
        ("return x.repeat(2**26, 1)", (None, None, None), "too large"),
    ],
)
def test_an_unusable_task_says_why(auditor, forward, facts, words):
    audit = auditor.audit(task(forward))
    assert (audit.usable, (audit.runs, audit.reproducible, audit.depends_on_input)) == (False, facts)
    assert words in audit.problems[0]
    assert (audit.reference_ms is None) == (audit.runs is False)


def test_an_output_that_underflows_is_reported(auditor):
    assert "underflows" in auditor.audit(task("return x.cumprod(1)", "torch.rand(4, 8000)")).problems[0]


def audited(task, **settings):
    return Auditor(config := GraderConfig(device="sim", **settings), 0, open_device(config)).audit(task)


def test_the_first_workload_is_audited_and_not_the_size_as_written(auditor):
    unlucky = SOURCE.replace("4, 32", "4, 13")
    audit = auditor.audit(Task("listed", unlucky + "WORKLOADS = [{'columns': 4000}, {'columns': 8}]"))
    assert (audit.usable, audit.workloads, audit.checked_size) == (True, 2, "full")
    assert audit.reference_ms == auditor.audit(Task("first", SOURCE.replace("4, 32", "4, 4000"))).reference_ms


@pytest.mark.parametrize(
    ("ending", "shapes", "words"),
    [
        ("WORKLOADS = [{'columns': 8}, {'columns': 13}]", {}, "at columns=13, forward raised"),
        ("", {"columns": [13, 8]}, "at columns=13, forward raised"),
        ("", {"colums": [8]}, "Did you mean 'columns'"),
        ("WORKLOADS = 3", {}, "must be a list"),
    ],
)
def test_every_workload_must_be_usable(ending, shapes, words):
    audit = audited(Task("listed", SOURCE + ending), shapes=shapes)
    assert (audit.usable, audit.passes, words in audit.problems[0]) == (False, {}, True), audit.problems


def test_under_backward_gradients_are_part_of_the_answer():
    sparse = audited(task("return x.amax(1)"), backward=True)
    assert (sparse.usable, sparse.problems) == (True, [])
    assert "no backward pass" in audited(task("return x.argmax(1)"), backward=True).problems[0]
    assert audited(task("return x.clone()"), backward=True).passes["strict"] == ["copy"]
