"""What the estimate rewards, and what it must not."""

import textwrap
from dataclasses import replace

import pytest

from kernelgym.backends.base import Launching, Mode
from kernelgym.config import GraderConfig
from kernelgym.devices.estimate import estimate_ms, fitted, total_ms
from kernelgym.devices.gpus import gpu_spec
from kernelgym.grader.meta_task import MetaTask
from kernelgym.grader.performance.profile import estimated_baseline_ms
from kernelgym.grader.runners import Runners
from kernelgym.runner.scratch import SourceBundle
from rewards.evidence import Launch, Op, OpKind
from tests.support.helpers import task

GPU, CONFIG = gpu_spec("h100"), GraderConfig(device="sim")
SQUARE = task("return x", "torch.randn(4096, 4096)")
TINY, LONG = Op("tiny", OpKind.TORCH, bytes=4), Op("long", OpKind.TORCH, bytes=10**9)
PRODUCT = """
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, n, 64):
        tile = tl.load(x + (me * 64 + i[:, None]) * 4096 + k + i[None, :])
        total += tl.dot(tile, tl.trans(tile))
    tl.store(out + me * 4096 + i[:, None] * 64 + i[None, :], total)
"""


@pytest.fixture(scope="module")
def launches(grader):
    """Dry-run a kernel's body once for each launch, which is a grid and further arguments."""
    runners, dry_run = Runners(grader.worker.fork_server, CONFIG), MetaTask(SQUARE, CONFIG, 0).reference.dry_run()

    def run(body, *calls, inside=False):
        kernel = "@triton.jit\ndef kernel(x, out, n):\n    me = tl.program_id(0)\n"
        kernel += textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
        lines = "".join(f"kernel[({grid},)](x, out, {arguments})\n" for grid, arguments in calls)
        forward = textwrap.indent(f"{kernel * inside}out = torch.empty_like(x)\n{lines}return out", " " * 8)
        code = f"import torch, triton, triton.language as tl\n{kernel * (not inside)}"
        code += f"class ModelNew(torch.nn.Module):\n    def forward(self, x):\n{forward}\n"
        with runners.dry(GPU, SourceBundle(code), Mode(Launching.SAMPLE), runners.budget()) as runner:
            return [estimate_ms(op, GPU) for op in runner.send(dry_run).trace.of(OpKind.KERNEL)]

    return run


def test_stages_help_only_a_loop_that_repeats(launches):
    calls = [(64, f"{length}, num_stages={stages}") for length in (4096, 64) for stages in (1, 3)]
    single, pipelined, once, once_pipelined = launches(PRODUCT, *calls)
    assert pipelined < 0.8 * single
    assert once_pipelined == once


def test_two_loads_on_one_line_earn_nothing(launches):
    body = """
        i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        at = x + (me * 64 + i[:, None]) * 4096 + i[None, :]
        for k in range(0, n, 64):
            a = tl.load(at + k){}b = tl.load(at + k + 2048)
            total += tl.dot(a, b)
        tl.store(out + me * 4096 + i[:, None] * 64 + i[None, :], total)
    """
    apart, together = (launches(body.format(gap), (64, "2048, num_stages=2")) for gap in ("\n" + " " * 12, "; "))
    assert together == apart


def test_stages_that_the_compiler_ignores_earn_nothing(launches):
    body = """
        i, total = tl.arange(0, 128), tl.zeros((128,), tl.float32)
        for k in range(0, n, 128):
            total += tl.load(x + me * 4096 + k + i)
        tl.store(out + me * 128 + i, total)
    """
    few, many = launches(body, (64, "4096, num_stages=1"), (64, "4096, num_stages=8"))
    assert few == many


def test_scattered_stores_and_tiny_programs_are_slow(launches):
    rows, columns = launches(
        "i = tl.arange(0, 4096)\ntl.store(out + me * (4096 // n) + i * n, tl.load(x + me * 4096 + i))",
        (4096, "1"),
        (4096, "4096"),
    )
    (one_by_one,) = launches("tl.store(out + me, tl.load(x + me))", (4096 * 4096, "0"))
    assert 2 * 4096 * 4096 * 4 / GPU.bandwidth_gb_s / 1e6 < rows < columns / 4 < one_by_one / 8


def test_a_kernel_that_forward_defines_is_loaded_at_each_call(launches):
    call = "tl.store(out + me, tl.load(x + me))", (4, "0")
    assert launches(*call, inside=True)[0] > 50 * launches(*call)[0]


def test_the_host_launches_while_the_gpu_works_unless_it_waits_for_a_value():
    host, tail = fitted().host_ms, [TINY] * 10
    assert total_ms(tail, GPU) == pytest.approx(10 * host, rel=0.01)
    assert 0 < total_ms([LONG, *tail], GPU) - estimate_ms(LONG, GPU) < 3 * host
    assert total_ms([LONG, Op("item", OpKind.HOST, bytes=4), *tail], GPU) > estimate_ms(LONG, GPU) + 10 * host


def test_a_kernel_is_no_cheaper_to_launch_than_an_operator():
    idle = Op("kernel", OpKind.KERNEL, launch=Launch())
    for category in fitted().operators:
        assert estimate_ms(idle, GPU) == pytest.approx(estimate_ms(replace(TINY, category=category), GPU), rel=1e-4)


def test_the_compiled_baseline_is_never_slower_than_the_eager_one():
    def times(body):
        trace = MetaTask(task(body, "torch.randn(4096, 4096)"), CONFIG, 0).trace
        return [estimated_baseline_ms(trace, GPU, baseline) for baseline in ("eager", "compile")]

    (eager, compiled), (one_pass, _), (_, chain) = map(times, ("return x.sum(1)", "return -x", "return (-x).exp() + 1"))
    assert compiled == eager
    assert chain == pytest.approx(one_pass, rel=0.05)
