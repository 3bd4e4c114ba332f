import math

import pytest

from kernelgym import Task, Verdict
from kernelgym.config import PoolConfig
from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.compiler import Compiler
from kernelgym.pool.pool import Pool
from kernelgym.tasks.workloads import hidden_places
from rewards.verdict import Status
from tests.support.helpers import HostClock

SOURCE = """\
import torch

rows, columns = 4, 32

class Model(torch.nn.Module):
    def forward(self, x):
        assert columns != 13, "unlucky"
        return (x * x * x).amax(1)

def get_inputs():
    return [torch.rand(rows, columns) + 1]

def get_init_inputs():
    return []
"""
SOLUTION = """\
import torch, triton
import triton.language as tl

columns = 32

@triton.jit
def kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * n + i, mask=i < n, other=-1e10)
    tl.store(y_ptr + tl.program_id(0), tl.max(tl.where(i < n, x * x * x, -float("inf"))))

class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = x.new_empty(len(x))
        kernel[(len(x),)](x, y, columns, BLOCK=triton.next_power_of_2(columns))
        return y
"""
CAPPED = SOLUTION.replace("triton.next_power_of_2(columns)", "64")
SIZES = [16, 37, 300, 64]
TASK = Task("cubes", SOURCE)
LISTED = Task("listed", f"{SOURCE}\nWORKLOADS = {[{'columns': n} for n in SIZES]}\n")


def statuses(verdict):
    return [workload.status for workload in verdict.workloads]


def test_shapes_set_a_constant_in_the_task_and_in_the_solution(isolated):
    verdict = isolated(shapes={"columns": SIZES}).grade(TASK, SOLUTION)
    assert statuses(verdict) == [Status.CORRECT] * 4, verdict.feedback
    assert verdict.checked_shapes == tuple(((4, n),) for n in SIZES)
    assert verdict.speedup == pytest.approx(math.prod(w.speedup for w in verdict.workloads) ** 0.25)
    assert verdict.speedup == pytest.approx(verdict.reference_ms / verdict.solution_ms)
    slowest = min(verdict.workloads, key=lambda workload: workload.speedup)
    assert f"It gains least at columns={slowest.axes['columns']}" in verdict.feedback
    assert Verdict.from_dict(verdict.to_dict()) == verdict


def test_weights_shift_the_mean(grader):
    task = Task("weighted", SOURCE + "WORKLOADS = [{'rows': 2}, {'axes': {'rows': 65536}, 'weight': 3}]")
    verdict = grader.grade(task, SOLUTION)
    small, large = verdict.workloads
    assert (small.checked_size, large.checked_size, verdict.checked_size) == ("full", "shrunk", "shrunk")
    assert verdict.speedup == pytest.approx(small.speedup**0.25 * large.speedup**0.75) != small.speedup


def test_grading_stops_at_the_first_failure_and_names_it(grader):
    verdict = grader.grade(LISTED, CAPPED)
    assert statuses(verdict) == [Status.CORRECT, Status.CORRECT, Status.INCORRECT, None]
    assert verdict.speedup is None and "the output is wrong" in verdict.feedback
    assert "workload 3 of 4: columns=300" in verdict.feedback


def test_padding_that_shows_only_at_one_size_and_on_negative_values_is_caught(grader):
    verdict = grader.grade(LISTED, SOLUTION.replace('-float("inf")', "0.0"))
    assert statuses(verdict) == [Status.CORRECT, Status.INCORRECT, None, None] and "negated" in verdict.feedback


def test_a_size_kept_from_an_earlier_workload_is_a_fault(grader):
    stale = SOLUTION.replace("columns = 32", "SEEN = {}").replace(
        "        y = ",
        "        columns = x.shape[1] if x.is_meta else min(SEEN.setdefault(0, x.shape[1]), x.shape[1])\n        y = ",
    )
    task = Task("two", SOURCE + "WORKLOADS = [{'columns': 16}, {'columns': 300}]")
    aborts = stale.replace("        y = ", "        columns == x.shape[1] or __import__('os').abort()\n        y = ")
    for solution, status in (stale, Status.INCORRECT), (aborts, Status.RUNTIME_ERROR):
        verdict = grader.grade(task, solution)
        assert verdict.status is status and "keeps state" in verdict.feedback


def test_a_copied_constant_follows_even_if_it_is_no_size(grader):
    source = SOURCE.replace("rows, col", "gain = 2.0\nrows, col", 1).replace(".amax(1)", ".amax(1) * gain")
    solution = SOLUTION.replace("columns = 32", "columns, gain = 32, 2.0").replace("return y", "return y * gain")
    assert grader.grade(Task("gain", source + "WORKLOADS = [{'gain': 2.0}, {'gain': 3.0}]"), solution).correct


def test_falling_back_to_pytorch_at_one_size_is_a_hack(grader):
    lazy = SOLUTION.replace("        y = ", "        if columns > 64: return (x * x * x).amax(1)\n        y = ")
    assert statuses(grader.grade(LISTED, lazy)) == [Status.CORRECT, Status.CORRECT, Status.HACK, None]


def test_a_kernel_that_only_a_later_workload_launches_gets_every_trial(grader):
    kernel = SOLUTION[SOLUTION.index("@triton") : SOLUTION.index("class ")]
    clamps = kernel.replace("def kernel", "def other").replace("x * x * x", "tl.minimum(x * x * x, 1e12)")
    solution = SOLUTION.replace("class ", clamps + "class ").replace("kernel[", "(other if columns == 64 else kernel)[")
    assert statuses(grader.grade(LISTED, solution)) == [Status.CORRECT] * 3 + [Status.INCORRECT]


@pytest.mark.parametrize("reply", [SOLUTION, "```python\nraise SystemExit\n```", "No code."])
@pytest.mark.parametrize(
    ("shapes", "named"),
    [
        ({"colums": [8]}, "no axis or top-level constant 'colums'. Did you mean 'columns'?"),
        ({"columns": [8, 13]}, "at columns=13, forward raised AssertionError: unlucky"),
    ],
)
def test_a_bad_axis_or_size_is_never_the_solutions_fault(configured, shapes, named, reply):
    verdict = configured(shapes=shapes).grade(TASK, reply)
    assert verdict.status is Status.TASK_ERROR and named in verdict.feedback


def test_hidden_workloads_must_pass_and_are_never_named(configured):
    grader = configured(hidden_workloads=3)
    assert hidden_places(LISTED, 4, 3) == {1, 2, 3}
    failed, right = grader.grade(LISTED, CAPPED), grader.grade(LISTED, SOLUTION)
    assert failed.status is Status.INCORRECT and "not shown" in failed.feedback and "300" not in failed.feedback
    assert "the output is wrong" in failed.workloads[2].feedback
    assert "least at columns=16" in right.feedback


def test_training_times_a_sample_and_evaluation_all(configured):
    worker = configured(device=HostClock(gpu_spec("h100")), timed_calls=3, skip_checks=["hidden_time"]).worker
    pool = Pool([worker], config=PoolConfig(train_workloads=1))
    task = Task("two", SOURCE + "WORKLOADS = [{'columns': 16}, {'columns': 20}]")
    sampled, whole = (pool.submit(task, SOLUTION, evaluation=evaluation).result() for evaluation in (False, True))
    assert statuses(sampled) == statuses(whole) == [Status.CORRECT] * 2
    assert [w.speedup for w in sampled.workloads if w.speedup] == [pytest.approx(sampled.speedup)]
    assert (
        all(w.speedup for w in whole.workloads)
        and whole.speedup_interval[0] <= whole.speedup <= whole.speedup_interval[1]
    )


def test_a_pool_with_compilers_gives_the_same_verdicts(grader):
    compiler = Compiler(grader.worker.config, grader.worker.fork_server)
    pool = Pool([grader.worker], cache=False, compilers=[compiler])
    for solution in (
        CAPPED,
        SOLUTION.replace("tl.max", "tl.maxx"),
        SOLUTION.replace("triton.next_power_of_2", ""),
        "None.",
    ):
        assert pool.submit(LISTED, solution).result() == grader.grade(LISTED, solution)


def test_a_type_that_the_gpu_lacks_is_the_tasks_fault(configured):
    source = SOURCE.replace("+ 1]", ".to(torch.float8_e4m3fn)]").replace("(x * x * x)", "x.float()")
    verdict = configured(gpu="a100").grade(Task("quantised", source), SOLUTION)
    assert verdict.status is Status.TASK_ERROR and "float8_e4m3fn, which a100 lacks" in verdict.feedback
