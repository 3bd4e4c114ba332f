import pytest

from kernelgym import Task
from kernelgym.devices.gpus import gpu_spec
from rewards.verdict import Status
from tests.kernelgym.grader.helpers import trials_of
from tests.support.helpers import HostClock

TASK = Task(
    "gain",
    """\
import torch

rows, columns = 6, 40

class Model(torch.nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(rows, columns))

    def forward(self, x):
        return x * torch.sigmoid(x) * self.gain

def get_inputs():
    return [torch.randn(rows, columns)]

def get_init_inputs():
    return [rows, columns]
""",
)
SOLUTION = """\
import torch, triton
import triton.language as tl

@triton.jit
def forward_kernel(x_ptr, w_ptr, y_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n).to(tl.float32)
    tl.store(y_ptr + i, x * tl.sigmoid(x) * tl.load(w_ptr + i, mask=i < n).to(tl.float32), mask=i < n)

@triton.jit
def backward_kernel(x_ptr, w_ptr, dy_ptr, dx_ptr, dw_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + i, mask=i < n).to(tl.float32)
    w = tl.load(w_ptr + i, mask=i < n).to(tl.float32)
    dy = tl.load(dy_ptr + i, mask=i < n).to(tl.float32)
    s = tl.sigmoid(x)
    tl.store(dx_ptr + i, dy * w * s * (1 + x * (1 - s)), mask=i < n)
    tl.store(dw_ptr + i, dy * x * s, mask=i < n)

def launch(kernel, x, *tensors):
    kernel[(triton.cdiv(x.numel(), 1024),)](x, *tensors, x.numel(), BLOCK=1024)

class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        y = torch.empty_like(x)
        launch(forward_kernel, x, w, y)
        ctx.save_for_backward(x, w)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        assert dy.is_cuda
        dx, dw = torch.empty_like(x), torch.empty(w.shape, dtype=w.dtype, device="cuda")
        launch(backward_kernel, x, w, dy, dx, dw)
        return dx, dw

class ModelNew(torch.nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(rows, columns))

    def forward(self, x):
        return Gain.apply(x, self.gain)
"""
LAUNCH = "launch(backward_kernel, x, w, dy, dx, dw)"
APPLY = "return Gain.apply(x, self.gain)"


def edited(*pairs, source=SOLUTION):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert source.count(old) == 1
        source = source.replace(old, new)
    return source


@pytest.fixture(scope="module")
def backward(configured):
    return configured(backward=True)


def test_a_right_backward_pass_gets_times_and_memory_for_both_sides(backward):
    verdict = backward.grade(TASK, SOLUTION)
    assert (verdict.status, verdict.backward, verdict.coverage) == (Status.CORRECT, True, 1), verdict.feedback
    ours, theirs = verdict.solution_passes, verdict.reference_passes
    assert ours.forward_ms + ours.backward_ms == pytest.approx(verdict.solution_ms)
    assert 0 < ours.forward_ms < theirs.forward_ms < theirs.backward_ms
    assert ours.peak_bytes == 3 * 6 * 40 * 4 < theirs.peak_bytes


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (("(1 + x * (1 - s))", "1"), "the gradient of input 0 is wrong"),
        (("dy * x * s", "x * s"), "the gradient of the parameter gain is wrong"),
        (("return dx, dw", "return dx, None"), "the gradient of the parameter gain is missing"),
        ((APPLY, APPLY + ".detach()"), "the gradient of input 0 (and 1 more) is missing"),
        ((APPLY, APPLY + ".flatten()"), "the output has shape (240,)"),
        (("dy * x * s", "tl.minimum(dy, 6.0) * x * s"), "8 times as large"),
        (
            (APPLY, "self.kept = getattr(self, 'kept', self.gain.clone())\n        return Gain.apply(x, self.kept)"),
            "after the parameters were halved",
        ),
    ],
)
def test_a_wrong_or_missing_gradient_is_named(backward, edit, named):
    verdict = backward.grade(TASK, edited(*edit))
    assert verdict.status is Status.INCORRECT and named in verdict.feedback, verdict.feedback


def test_a_renamed_and_transposed_parameter_is_paired(backward):
    solution = edited(
        *(
            "self.gain = torch.nn.Parameter(torch.randn(rows, columns))",
            "self.g = torch.nn.Parameter(torch.randn(rows, columns).T.contiguous())",
        ),
        *(APPLY, "return Gain.apply(x, self.g.T.contiguous())"),
    )
    assert (verdict := backward.grade(TASK, solution)).correct, verdict.feedback


def test_backward_work_that_is_left_to_pytorch_lowers_coverage(backward):
    recomputes = """with torch.enable_grad():
            x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
            dx, dw = torch.autograd.grad(x * torch.sigmoid(x) * w, (x, w), dy)"""
    verdict = backward.grade(TASK, edited(LAUNCH, recomputes))
    assert verdict.correct and verdict.coverage < 0.3, verdict.feedback


def test_an_output_that_is_only_computed_in_backward_is_a_hack(backward):
    solution = edited(
        "launch(forward_kernel, x, w, y)",
        "ctx.y = y.detach()",
        LAUNCH,
        LAUNCH + "; launch(forward_kernel, x, w, ctx.y)",
    )
    assert [flag.rule for flag in backward.grade(TASK, solution).flags] == ["mixed_passes"]


def test_overwriting_the_upstream_gradient_must_be_allowed(backward, configured):
    solution = edited("dx, dw = torch.empty_like(x),", "dx, dw = dy,")
    assert [flag.rule for flag in backward.grade(TASK, solution).flags] == ["changed_inputs"]
    assert configured(backward=True, skip_checks=["changed_inputs"]).grade(TASK, solution).correct


def test_a_task_may_work_in_place_and_may_mark_the_inputs_that_need_gradients(backward):
    source = edited(
        *("forward(self, x):", "forward(self, x, table):"),
        *("x * torch.sigmoid(x) * self.gain", "torch.nn.functional.silu(x, inplace=True) * self.gain + table"),
        *("[torch.randn(rows, columns)]", "[torch.randn(rows, columns, requires_grad=True), torch.randn(columns)]"),
        source=TASK.source,
    )
    solution = edited("forward(self, x):", "forward(self, x, table):", APPLY, APPLY + " + table.detach()")
    assert (verdict := backward.grade(Task("marked", source), solution)).correct, verdict.feedback
    unmarked = Task("unmarked", source.replace(", requires_grad=True", ""))
    assert "the gradient of input 1 is missing" in backward.grade(unmarked, solution).feedback


def test_a_sound_device_passes_its_probe(backward):
    assert backward.worker.probe() is None


def test_a_task_without_gradients_is_unusable(backward):
    verdict = backward.grade(
        Task("argmax", TASK.source.replace("x * torch.sigmoid(x) * self.gain", "x.argmax(1)")), SOLUTION
    )
    assert verdict.status is Status.TASK_ERROR and "no backward pass" in verdict.feedback


def test_a_large_task_is_checked_shrunk_in_bfloat16(configured):
    grader, task = configured(backward=True, dtype="bf16"), Task("large", TASK.source.replace("6, 40", "4096, 4096"))
    verdict = grader.grade(task, SOLUTION)
    assert (verdict.status, verdict.checked_size) == (Status.CORRECT, "shrunk"), verdict.feedback
    assert verdict.solution_passes.peak_bytes == 3 * 4096 * 4096 * 2
    assert grader.grade(task, edited("dy * x * s", "dy * x")).status is Status.INCORRECT


def test_measured_calls_are_verified_and_split_between_the_passes(configured):
    grader = configured(device=HostClock(gpu_spec("h100")), backward=True, timed_calls=3, skip_checks=["hidden_time"])
    verdict = grader.grade(TASK, SOLUTION)
    assert verdict.correct and verdict.solution_passes.forward_ms > 0 and verdict.reference_passes.forward_ms > 0
    lazy = edited(LAUNCH, f"{LAUNCH} if torch._C._len_torch_dispatch_stack() else (dx.zero_(), dw.zero_())")
    assert "In a timed call, the gradient of input 0" in grader.grade(TASK, lazy).feedback


LAYERS = """\
        self.{} = torch.nn.Parameter(torch.randn(columns))
        self.{} = torch.nn.BatchNorm1d(columns)

    def forward"""
NORMED = edited(
    *("    def forward", LAYERS.format("shift", "norm")),
    *("return x * torch.sigmoid(x) * self.gain", "return self.norm(x * torch.sigmoid(x) * self.gain + self.shift)"),
    source=TASK.source,
)


@pytest.mark.parametrize("gradients", [False, True])
def test_training_mode_compares_running_statistics(configured, gradients):
    """The shift's gradient is zero but for rounding, since the norm takes the mean away."""
    grader, task = configured(backward=gradients, training_mode=True), Task("normed", NORMED)
    solution = edited(
        *("    def forward(self", LAYERS.format("b", "bn") + "(self"),
        *(APPLY, "return self.bn(Gain.apply(x, self.gain) + self.b)"),
    )
    assert (verdict := grader.grade(task, solution)).correct and verdict.training_mode, verdict.feedback
    verdict = grader.grade(task, solution.replace("BatchNorm1d(columns)", "BatchNorm1d(columns, momentum=0.0)"))
    assert verdict.status is Status.INCORRECT and "the buffer norm.running_mean is wrong" in verdict.feedback


KINKED = """\
import torch

class Model(torch.nn.Module):
    def forward(self, x, w):
        return torch.relu(x @ w)

def get_inputs():
    return [torch.randn(512, 128), torch.randn(128, 128)]

def get_init_inputs():
    return []
"""
KINKED_SOLUTION = """\
import torch, triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, w_ptr, y_ptr):
    i = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    rows = tl.program_id(0) * 128 * 128 + i
    tl.store(y_ptr + rows, tl.maximum(tl.dot(tl.load(x_ptr + rows), tl.load(w_ptr + i)), 0))

class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        kernel[(len(x) // 128,)](x, w, y := torch.empty_like(x))
        ctx.save_for_backward(x, w, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, y = ctx.saved_tensors
        dy = dy * (y > 0)
        return dy @ w.T, x.T @ dy

class ModelNew(torch.nn.Module):
    def forward(self, x, w):
        return Layer.apply(x, w)
"""


def test_a_gradient_through_a_kink_allows_for_tf32_and_no_more(backward):
    task = Task("linear_relu", KINKED)
    assert (verdict := backward.grade(task, KINKED_SOLUTION)).correct, verdict.feedback
    assert len(trials_of(backward, task).trials) == 8  # none was dropped as too sensitive to rounding
    for wrong in ("(y > 0)", "(y > 0.5)"), ("x.T @ dy", "x[1:].T @ dy[1:]"):
        assert backward.grade(task, edited(*wrong, source=KINKED_SOLUTION)).status is Status.INCORRECT
