"""Coverage, precision and hardware figures on traces, with kernels whose work is not counted, as on a GPU."""

import pytest
import torch
import torch.nn.functional as F

from kernelgym.backends.base import Work
from kernelgym.devices.base import precision
from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.performance.coverage import coverage, displaced_work
from kernelgym.grader.performance.hardware import achieved, floor_ms
from kernelgym.grader.performance.profile import estimated_baseline_ms
from kernelgym.grader.performance.unpriced import charged
from kernelgym.runner.tracer import Tracer
from rewards.evidence import Evidence
from rewards.hacking import find_hacks
from tests.support.helpers import solution, task

GPU = gpu_spec("h100")
X, W, V, FOLDED, IMAGE, FILTERS = (
    torch.empty(shape, device="meta") for shape in ((8192, 1024), *[(1024, 1024)] * 3, (8, 64, 32, 32), (64, 64, 3, 3))
)


def traced(forward, x=X):
    """Trace `forward(x, kernel)`, where `kernel(*tensors)` launches one whose output is like its first tensor."""
    tracer = Tracer(tf32=False)

    def kernel(*tensors):
        out = torch.empty_like(tensors[0])
        loaded, stored = ({t.untyped_storage(): t.nbytes for t in side} for side in (tensors, [out]))
        tracer.launch("kernel", (1,), (*tensors, out), lambda: Work(loaded, stored))
        return out

    with precision(tf32=False):
        return tracer.trace(lambda: forward(x, kernel), x)[1]


def two_layers(x, _):
    return (x @ W @ V).relu()


def attention(x, _):
    return (x @ x.T / 32).softmax(-1) @ x


def chain(x, _):
    return (x.sin().cos().exp().tanh().abs() * 2).square()


def fused_attention(x):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*[x[None, None]] * 3)[0]


def padded(x, kernel):
    for _ in range(100):
        x = kernel(x)
    return x


@pytest.mark.parametrize(
    ("reference", "solution"),
    [
        (two_layers, lambda x, kernel: kernel(x @ FOLDED)),
        (two_layers, lambda x, kernel: padded(x @ FOLDED, kernel)),
        (lambda x, _: (x[:, None] * W).sum(-1).relu(), lambda x, kernel: kernel(x @ W.T)),
        (attention, lambda x, kernel: fused_attention(kernel(x))),
        (attention, lambda x, kernel: fused_attention(padded(x, kernel))),
        (two_layers, lambda x, kernel: kernel(torch.conv_tbc(x[None], FOLDED[None], V[0])[0])),
    ],
)
def test_what_pytorch_saves_is_not_the_kernels(reference, solution):
    assert coverage(traced(reference), [traced(solution)], GPU) < 0.1


@pytest.mark.parametrize(
    ("reference", "solution"),
    [
        (two_layers, lambda x, kernel: kernel(x, FOLDED)),
        (two_layers, lambda x, kernel: kernel(x @ W, V)),
        (two_layers, lambda x, kernel: kernel(x @ W, V.T.contiguous())),
        (two_layers, lambda x, kernel: kernel(kernel(x, W), V).relu_()),
        (chain, lambda x, kernel: kernel(x).square()),
        (chain, lambda x, kernel: (y := kernel(x)) * y),
        (chain, lambda x, kernel: kernel(x.clone())),
    ],
)
def test_a_kernel_keeps_all_that_it_displaced(reference, solution):
    reference, solution = traced(reference), traced(solution)
    assert coverage(reference, [solution], GPU) == pytest.approx(displaced_work(reference, solution, GPU), abs=0.01)


def test_an_unpriced_operator_costs_the_solution_unless_the_reference_runs_it_too():
    reference, unknown = traced(two_layers), traced(lambda x, _: torch.conv_tbc(x[None], W[None], V[0]))
    times = [estimated_baseline_ms(trace, GPU, "eager") for trace in (unknown, reference)]
    assert times[0] < times[1] < estimated_baseline_ms(charged(unknown, reference, GPU), GPU, "eager")
    assert charged(unknown, unknown, GPU) == unknown


def in_tf32(call):
    with precision(tf32=True):
        return call()


def conv(x):
    return F.conv2d(x, FILTERS, padding=1).view(-1, 1024)


@pytest.mark.parametrize(
    ("solution", "flagged"),
    [
        (lambda x, _: in_tf32(lambda: conv(x) @ W), True),
        (lambda x, _: in_tf32(lambda: [half @ W for half in conv(x).chunk(2)]), True),
        (lambda x, kernel: in_tf32(lambda: kernel(x).view(-1, 1024) @ W), True),
        (lambda x, _: F.conv1d(conv(x)[..., None], W[..., None]), True),
        (lambda x, _: [half @ W for half in conv(x).chunk(2)], False),
        (lambda x, kernel: [kernel(conv(half), W) for half in x.chunk(2)], False),
        (lambda x, kernel: kernel(in_tf32(lambda: FILTERS.flatten(1) @ F.unfold(x, 3, padding=1)), W), False),
    ],
)
def test_precision_is_judged_operator_by_operator(solution, flagged):
    evidence = Evidence(traced(lambda x, _: conv(x) @ W, IMAGE), (traced(solution, IMAGE),) * 2)
    assert bool(find_hacks(evidence, ["changed_precision"])) == flagged


def test_hardware_figures_have_real_flops_and_only_the_traffic_that_is_needed():
    x, w, v = X.half(), W.half(), V.half()
    reference, solution = traced(lambda x, _: (x @ w).relu() @ v, x), traced(lambda x, kernel: kernel(x, w, v), x)
    hardware = achieved(reference, solution, 1.0, GPU, ())
    assert hardware.tflops == pytest.approx(4 * 8192 * 1024**2 / 1e9, rel=0.001)
    assert hardware.bandwidth_gb_s == pytest.approx((2 * x.nbytes + 2 * w.nbytes) / 1e6)
    assert hardware.bound == "compute"


@pytest.mark.parametrize("ms", [1, 0.1, 0.001])
def test_no_rate_is_above_its_limit(ms):
    hardware = achieved(traced(two_layers), traced(lambda x, kernel: kernel(x, W, V)), ms, GPU, ())
    assert max(hardware.bandwidth_share, hardware.compute_share) <= 1
    assert hardware.tflops <= GPU.tf32_tflops


def test_pytorchs_products_bound_a_solutions_time():
    assert floor_ms(traced(lambda x, kernel: kernel(x, W)), 0, GPU) == 0 < floor_ms(traced(two_layers), 0, GPU)


def test_a_small_kernel_gets_no_credit_for_steps_that_pytorch_regrouped(grader):
    by_row = "return torch.stack([((x - row) * 0.5 * 0.25).abs().sum(-1) for row in x]) + x.sigmoid()[:, :1]"
    at_once = "out = (x - x[:, None]).abs().sum(-1) / 8 + out[:, :1]"
    verdict = grader.grade(task(by_row, "torch.randn(256, 32)"), solution("y = tl.sigmoid(x)", after=at_once))
    assert verdict.correct, verdict.feedback
    assert verdict.coverage < 0.1
