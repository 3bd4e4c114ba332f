"""Tasks as large as KernelBench's largest, and who is blamed when the card is full."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from benchmarks.device_memory import honest_shaped
from kernelgym import Grader
from kernelgym.config import GraderConfig
from kernelgym.grader.correctness import inputs
from kernelgym.grader.correctness.protocols import PROTOCOLS
from kernelgym.grader.executors.gpu_memory import needed_bytes
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.runner_session import RunnerSession
from kernelgym.runner.checksums import checksum
from kernelgym.runner.fork_client import ForkServer
from kernelgym.runner.guards import Guards
from tests.standin.run import GB
from tests.support.helpers import task

pytestmark = pytest.mark.standin
ROWS_OF_8_GB = task("return x / x.norm(dim=1, keepdim=True)", "torch.rand(32768, 65535)")
POOL_OF_16_GB = task("return torch.nn.functional.avg_pool2d(x, 11)", "torch.rand(16, 64, 2048, 2048)")


@pytest.fixture(scope="module")
def grader():
    with Grader(device="cuda", cache=False, timed_calls=3) as grader:
        yield grader


@pytest.fixture
def made():
    """The graders that `grade` has made."""
    return []


@pytest.fixture
def grade(grader, configured, card, made):
    def grade(large, gb, **settings):
        card.reset(gb)
        device = grader.worker.device
        made.append(configured(replace(device, gpu=replace(device.gpu, memory_gb=gb)), **settings))
        return made[-1].grade(large, honest_shaped(MetaTask(large, GraderConfig(), 0)))

    return grade


@pytest.mark.parametrize("large", [ROWS_OF_8_GB, POOL_OF_16_GB], ids=["8 GiB in and out", "16 GiB in"])
@pytest.mark.parametrize(("gb", "reuse_gb"), [(80, 2), (56, 0)])  # in 56, the first one's float64 run does not fit
def test_the_largest_tasks_fit_with_every_hidden_input(made, grade, card, large, gb, reuse_gb):
    verdict = grade(large, gb, reuse_gb=reuse_gb)
    assert verdict.correct, verdict.feedback
    (trial_set,) = made[0].worker.executor.prepare(large).trial_sets
    assert tuple(trial.variation for trial in trial_set.trials) == PROTOCOLS["strict"].variations
    assert card.peak > needed_bytes(MetaTask(large, GraderConfig(), 0))


@pytest.mark.parametrize(
    "gb", [12, 24, 40, 46], ids=["its inputs", "the referee's copy", "the runner's inputs", "the check"]
)
def test_a_task_that_cannot_fit_says_what_it_needs_and_leaves_the_card_empty(grade, gb):
    verdict = grade(POOL_OF_16_GB, gb, reuse_gb=0)
    assert (verdict.status, "needs about 48 GiB" in verdict.feedback) == ("task_error", True), verdict.feedback
    assert torch.cuda.memory_reserved() < GB


def test_tracing_makes_no_second_copy_of_a_buffer(card):
    card.reset(16)
    odd = Guards(torch.device("cuda", 0)).protect(
        torch.empty(5 * GB + 1, dtype=torch.half, device="cuda"), "empty", False
    )
    assert checksum(odd.untyped_storage())[0] == 10 * GB + 2
    del odd
    torch.cuda.empty_cache()


def test_a_hidden_input_that_does_not_fit_beside_a_runner_is_the_tasks_fault(grade, monkeypatch):
    greedy = inputs.Variation("greedy inputs", lambda x: (x.new_empty(6 * GB), x)[1])
    monkeypatch.setitem(inputs.VARIATIONS, "small", greedy)
    verdict = grade(ROWS_OF_8_GB, 56, reuse_gb=0)
    assert (verdict.status, "needs more GPU memory than the 56 GiB" in verdict.feedback) == ("task_error", True)


def test_a_solution_is_not_blamed_for_the_memory_that_its_tolerances_take(grade, monkeypatch):
    missed = RunnerSession.compare
    monkeypatch.setattr(
        RunnerSession, "compare", lambda *a: "off" if a[2].shared and a[0].entry != "Model" else missed(*a)
    )
    verdict = grade(POOL_OF_16_GB, 56, reuse_gb=0)
    assert verdict.correct, verdict.feedback


def test_a_task_is_not_dropped_because_another_program_fills_the_card(grader, grade, monkeypatch):
    monkeypatch.setattr(ForkServer, "restart", lambda _: None)
    with closing(grader.worker.device.new_arena(60 * GB)):  # outside the allocator, as another process's would be
        assert grade(ROWS_OF_8_GB, 80).status == "infra_error"
