from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from kernelgym import Grader, Task, load_tasks
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices import cuda_arena, select
from kernelgym.devices.cuda import Cuda, describe
from kernelgym.devices.gpus import gpu_spec
from kernelgym.pool.start import open_pool
from tests.kernelgym.grader.test_cases import cases
from tests.support.helpers import CASES, HONEST, ROOT, SWISH, WRONG, kernelgym, solution, task

LARGE = task(inputs="torch.randn(8192, 8192)")


def test_the_drivers_figures_replace_the_tables():
    properties = SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        multi_processor_count=132,
        shared_memory_per_block_optin=232448,
        L2_cache_size=50 * 2**20,
        total_memory=80 * 2**30,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    gpu = describe(properties, gpu_spec("a100"))
    assert (gpu.arch, gpu.shared_memory_kb, gpu.fp32_tflops) == (90, 227, gpu_spec("h100").fp32_tflops)
    assert gpu.bandwidth_gb_s == pytest.approx(3350, rel=0.01)


def test_a_runner_is_shown_the_referees_card(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-abc")
    monkeypatch.setattr(select, "local_gpus", lambda: 2)
    monkeypatch.setattr(select, "describe", lambda _, gpu: gpu)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: None)
    device = select.open_device(GraderConfig(device="cuda"), index=1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as in the fork server
    assert device.runner_environment() == {"CUDA_VISIBLE_DEVICES": "GPU-abc"}


def test_cudas_bindings_accept_the_arenas_structures():
    assert cuda_arena.allocation_properties(3).location.id == cuda_arena.read_write_access(3).location.id == 3


@pytest.fixture(scope="module")
def gpu():
    with Grader(device="cuda") as grader:
        yield grader


@pytest.mark.gpu
def test_doctor():
    result = kernelgym("doctor", "grader.device=cuda")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"transport": "host"}, {"sandbox": False}, {"baseline": "compile"}], ids=str)
def test_a_verdict_is_measured_and_profiled(settings):
    with Grader(device="cuda", **settings) as grader:
        verdict = grader.grade(LARGE, HONEST)
        assert (verdict.status, verdict.timing_source) == ("correct", "measured"), verdict.feedback
        assert verdict.profile_source == "measured", "PyTorch's profiler saw no kernel, so the profile is an estimate"
        assert verdict.solution_ms > 0 <= verdict.solution_spread
        assert [(row.name, row.custom) for row in verdict.profile] == [("kernel", True)]
        assert grader.grade(LARGE, WRONG).status == "incorrect"


@pytest.mark.gpu
def test_work_on_a_side_stream_is_charged(gpu):
    hidden = (
        "if not x.is_meta:\n    with torch.cuda.stream(torch.cuda.Stream()):\n        torch.cuda._sleep(20_000_000)"
    )
    assert gpu.grade(SWISH, solution(after=hidden)).solution_ms > 5  # 20 million cycles at under 4 GHz


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(cases()))
def test_cases(gpu, case):
    with Grader(device="cuda", timeout=10) if case["status"] == ["timeout"] else nullcontext(gpu) as grader:
        verdict = grader.grade(Task.from_file(CASES / case["task"]), (CASES / case["solution"]).read_bytes().decode())
    assert verdict.status in case["status"], f"{case['why']}\n{verdict.feedback}"
    low, high = case.get("coverage", (0, 1))
    assert not verdict.correct or low <= verdict.coverage <= high


@pytest.mark.gpu
@pytest.mark.parametrize("builtin", load_tasks("builtin")[::4], ids=lambda builtin: builtin.name)
def test_builtin_solutions(gpu, builtin):
    verdict = gpu.grade(builtin, (ROOT / "tests" / "solutions" / f"{builtin.name}.py").read_text())
    assert verdict.correct, verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["local", "ray"])
def test_a_gpu_runs_what_a_cpu_compiled_and_is_probed_after_a_fault(kind):
    if kind == "ray":
        pytest.importorskip("ray")
    stray = HONEST.replace("out_ptr + i", "out_ptr + 2**40 + i")
    with open_pool(PoolConfig(kind=kind, workers=1), GraderConfig(device="cuda"), 0) as pool:
        statuses = [pool.submit(LARGE, code).result().status for code in (stray, HONEST, solution("y = tl.tanh(x)"))]
        metrics = pool.metrics()
    assert statuses == ["runtime_error", "correct", "compile_error"]
    counts = {"late_builds": 0, "probes": 1, "restarts": 0, "stopped_early": 1, "reference_timings": 1}
    assert {name: metrics[name] for name in counts} == counts


@pytest.mark.gpu
def test_an_arena_starts_empty_and_is_shared():
    arena = Cuda(gpu_spec("h100")).new_arena(1000)
    other = type(arena)(arena.fd, arena.size)
    assert not other.memory.any()
    arena.write([torch.ones(4, dtype=torch.uint8)])
    assert other.memory.sum() == 4
