"""Scratch scripts on `sim`: their timing code, and what they are told."""

import pytest

from kernelgym.grader.script import NO_TIMES
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.runner.script import NOT_SIMULATED
from tests.support.helpers import SWISH, task

KERNEL = """\
import time, timeit, torch, triton, triton.language as tl
from torch.profiler import ProfilerActivity, profile, record_function
from triton.testing import do_bench, do_bench_cudagraph
@triton.jit
def double(p, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(p + i, 2 * tl.load(p + i))
x = torch.ones(4).cuda()
def launch(n=4):
    return double[(1,)](x, n)
"""


@pytest.fixture
def run(pool):
    return lambda script, on=SWISH: pool.run_tool(on, ToolKind.SCRIPT, "", script).result(120).text


def test_tritons_benchmarks_run_the_function_once_and_give_the_usual_shapes(run):
    script = """\
print(do_bench(launch), do_bench(launch, 5, 10, quantiles=[0.5, 0.2]), do_bench_cudagraph(launch, return_mode="all"))
print(x[0].item())
"""
    assert run(KERNEL + script) == f"1.0 [1.0, 1.0] [1.0]\n8.0\n{NO_TIMES}"


def test_pytorchs_profilers_run_the_code_and_record_nothing(run):
    script = """\
ready = lambda p: print("ready", p.step_num)
with profile(activities=[ProfilerActivity.CUDA], on_trace_ready=ready) as new, record_function("mine"):
    launch()
    new.step()
with torch.autograd.profiler.profile(use_device="cuda") as old:
    launch()
torch.profiler.tensorboard_trace_handler("traces")(new)
table = new.key_averages().table(sort_by="cuda_time_total", row_limit=5)
print(table + old.table(), list(new.events()), x[0].item())
"""
    assert run(KERNEL + script) == f"ready 1\n [] 4.0\n{NO_TIMES}"


@pytest.mark.parametrize(
    ("script", "noted"),
    [
        ("launch(8); do_bench(launch)", False),
        ("start = time.perf_counter(); launch(8); print(time.perf_counter() - start)", False),
        ("with profile(): launch(8)", False),
        ("start = time.time(); print(time.time() - start, 'x' * 9000); launch(8)", True),
    ],
)
def test_a_crash_has_the_note_on_times_only_if_one_was_taken(run, script, noted):
    text = run(KERNEL + script)
    assert ("out-of-bounds" in text, text.endswith(NO_TIMES), "timed" in text) == (True, noted, False), text


def test_a_launched_kernel_has_its_registers_and_a_missing_feature_is_named(run):
    text = run(KERNEL + "kernel = launch(); print(kernel.n_regs > 0, kernel.n_spills)\ntorch.cuda.CUDAGraph()")
    assert text.startswith("True 0\n") and text.endswith(NOT_SIMULATED)


def test_inputs_too_large_to_simulate_are_described(run):
    large = task("return x.relu().sum(1)", "torch.randn(rows, columns)", "rows, columns = 16384, 65536")
    assert "would make float32[16384, 65536]: 1,073,741,824 elements" in run("import task; task.get_inputs()", large)
