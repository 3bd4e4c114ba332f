"""The referee's use of device memory, as far as a CPU can show it."""

from dataclasses import dataclass, replace

import pytest
import torch

from kernelgym.config import GraderConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import TaskError
from kernelgym.grader.correctness.inputs import VARIATIONS
from kernelgym.grader.correctness.reference import Reference
from kernelgym.grader.executors.gpu_memory import GB, needed_bytes, refuse_if_too_large
from kernelgym.grader.meta_task import MetaTask
from kernelgym.runner.dispatch import OperatorWatch
from tests.support.helpers import task

H100 = replace(gpu_spec("h100"), memory_gb=80)


@dataclass(frozen=True)
class Crowded(Sim):
    elsewhere: int = 0

    def memory_held_elsewhere(self):
        return self.elsewhere


def reference(*args, **kwargs):
    return Reference(task(*args, **kwargs), Sim(H100), 0, False, False)


def meta(forward, gib):
    return MetaTask(task(forward, f"torch.rand({gib}, 2**28)"), GraderConfig(), 0)


@pytest.mark.parametrize("variation", [name for name in VARIATIONS if name[-1] not in "123456789"])
def test_an_input_is_varied_and_used_without_a_second_copy(variation):
    ours, storages = reference("return x.sum(1)", "torch.rand(512, 1024)"), set()

    def note(func, args, kwargs):
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_cpu and result.nbytes >= 2**21:
            storages.add(result.untyped_storage())
        return result

    with OperatorWatch(note):
        ours.outputs(ours.inputs(1, variation), 1, last_use=True)
    assert len(storages) == 1


@pytest.mark.parametrize(
    "inputs", ["KEPT", "KEPT[:2]", "KEPT.detach()", "torch.from_numpy(KEPT.numpy()[1:])", "cached()"]
)
def test_a_tensor_that_the_task_keeps_is_never_written(inputs):
    preamble = "import functools\nKEPT = torch.rand(4, 5)\ncached = functools.cache(lambda: torch.rand(4, 5))"
    ours = reference("return x.mul_(3)", inputs, preamble)
    before = ours.inputs(0, "plain")[0].clone()
    assert torch.equal(ours.inputs(0, "negated")[0], -before)
    ours.outputs(ours.inputs(0, "plain"), 0, last_use=True)
    assert torch.equal(ours.inputs(0, "plain")[0], before)


@pytest.mark.parametrize(
    "inputs", ["*[torch.rand(4)] * 2", "torch.rand(1).expand(4)", "torch.rand(4, requires_grad=True)"]
)
def test_inputs_that_cannot_be_written_in_place_are_varied_once(inputs):
    ours = reference(inputs=inputs)
    plain, negated = (torch.stack(ours.inputs(0, variation)) for variation in ("plain", "negated"))
    assert torch.equal(negated, -plain)


@pytest.mark.parametrize(
    ("forward", "gib"), [("return x.relu()", 5), ("return x.sum()", 3), ("return x.sin().cos().exp().t()", 7)]
)
def test_the_estimate_counts_the_arena_and_both_processes(forward, gib):
    assert needed_bytes(meta(forward, 1)) == pytest.approx(gib * GB, rel=1e-6)


@pytest.mark.parametrize(
    ("gib", "elsewhere", "again", "words"),
    [
        (20, 50, False, "needs about 100 GiB of GPU memory .estimated., which is more than the 80 GiB"),
        (15, 1, True, "needs more GPU memory than the 80 GiB of h100, of which its tensors take about 75"),
    ],
)
def test_a_task_that_ran_out_of_memory_is_refused_with_its_need(gib, elsewhere, again, words):
    with pytest.raises(TaskError, match=words):
        refuse_if_too_large(meta("return x.relu()", gib), Crowded(H100, elsewhere * GB), again)


@pytest.mark.parametrize(("device", "again"), [(Crowded(H100, 9 * GB), True), (Crowded(H100), False)])
def test_it_is_not_refused_if_something_else_may_have_taken_the_room(device, again):
    assert refuse_if_too_large(meta("return x.relu()", 15), device, again) is None
