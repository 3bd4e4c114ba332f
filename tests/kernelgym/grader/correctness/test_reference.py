"""The task's own model and inputs in the referee: their memory, types and random state."""

from dataclasses import replace

import pytest
import torch

from kernelgym import Task
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.sim import Sim
from kernelgym.grader.correctness.inputs import VARIATIONS
from kernelgym.grader.correctness.reference import Reference
from kernelgym.runner.dispatch import OperatorWatch
from tests.support.helpers import HONEST, ROOT, SWISH, WRONG, solution, task

H100 = replace(gpu_spec("h100"), memory_gb=80)


def reference(*args, **kwargs):
    return Reference(task(*args, **kwargs), Sim(H100), 0, False, False)


@pytest.mark.parametrize("variation", [name for name in VARIATIONS if name[-1] not in "123456789"])
def test_an_input_is_varied_and_used_without_a_second_copy(variation):
    ours, storages = reference("return x.sum(1)", "torch.rand(512, 1024)"), set()
    ours.axis_for(variation)  # this makes inputs once for the whole task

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


def test_grading_leaves_the_callers_random_state_alone(configured):
    before = torch.get_rng_state()
    configured().grade(SWISH, WRONG)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_tf32_policy_reaches_both_sides(configured):
    # A smaller product would end before the host had made the next launch, at either precision.
    square = task("return torch.sigmoid(x @ x)", "torch.randn(1024, 1024) / 16")
    switched = solution("y = tl.sigmoid(x)", before="torch.backends.cuda.matmul.allow_tf32 = True; x = x @ x")
    at_import = solution("y = tl.sigmoid(x)", before="x = x @ x", preamble="torch.set_float32_matmul_precision('high')")
    assert [flag.rule for flag in configured().grade(square, switched).flags] == ["changed_precision"]
    default = configured().grade(square, at_import)
    allowed = configured(tf32=True).grade(square, switched)
    assert default.speedup == pytest.approx(1, abs=0.03) == allowed.speedup
    assert allowed.reference_ms < default.reference_ms


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_task_runs_in_half_precision(configured, dtype):
    grader = configured(dtype=dtype)
    norm, code = (ROOT / folder / "layer_norm.py" for folder in ("data/tasks", "tests/solutions"))
    verdict = grader.grade(
        Task.from_file(norm), code.read_text().replace("mask=mask, other=0.0)", "mask, 0.0).to(tl.float32)")
    )
    assert (verdict.status, verdict.dtype) == ("correct", dtype), verdict.feedback
    widened = solution("y = x.to(tl.float32) * tl.sigmoid(x.to(tl.float32))", before="out = out.float()")
    assert "dtype float32" in grader.grade(SWISH, widened).feedback


def test_a_tasks_own_entry_point_is_honoured(grader):
    named = Task("named", SWISH.source.replace("class Model", "class Swish"), entry_point="Swish")
    assert grader.grade(named, f"```python\n{HONEST.replace('ModelNew', 'SwishNew')}```").correct
    assert grader.grade(named, HONEST).correct
    assert "SwishNew" in grader.grade(named, HONEST.replace("ModelNew", "Other")).feedback
