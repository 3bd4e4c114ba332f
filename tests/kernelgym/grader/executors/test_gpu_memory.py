"""The estimate of a task's GPU memory, and the refusal of a task that is too large."""

from dataclasses import dataclass, replace

import pytest

from kernelgym.config import GraderConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.errors import TaskError
from kernelgym.grader.executors.gpu_memory import GB, needed_bytes, refuse_if_too_large
from kernelgym.grader.meta_task import MetaTask
from tests.support.helpers import task

H100 = replace(gpu_spec("h100"), memory_gb=80)


@dataclass(frozen=True)
class Crowded(Sim):
    elsewhere: int = 0

    def memory_held_elsewhere(self):
        return self.elsewhere


def meta(forward, gib):
    return MetaTask(task(forward, f"torch.rand({gib}, 2**28)"), GraderConfig(), 0)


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
        refuse_if_too_large(meta("return x.relu()", gib), Crowded(H100, elsewhere=elsewhere * GB), again)


@pytest.mark.parametrize(("device", "again"), [(Crowded(H100, elsewhere=9 * GB), True), (Crowded(H100), False)])
def test_a_task_is_not_refused_if_something_else_may_have_taken_the_room(device, again):
    assert refuse_if_too_large(meta("return x.relu()", 15), device, again) is None
