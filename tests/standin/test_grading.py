"""The `cuda` device's control flow and memory. Kernels do nothing here, so `correct` means that no stage failed."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest

from benchmarks.gpu_check import backward
from kernelgym import Grader, Task
from kernelgym.backends.registry import BACKENDS
from kernelgym.config import GraderConfig, PoolConfig
from kernelgym.devices.arena import HostArena
from kernelgym.devices.cuda import Cuda
from kernelgym.devices.cuda_arena import CudaArena
from kernelgym.devices.gpus import gpu_spec
from kernelgym.envs.prompts import Prompts
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader.feedback import PASSED_CHECK
from kernelgym.grader.tool_messages import ToolKind
from kernelgym.pool.pool import Pool
from kernelgym.pool.start import open_pool
from tests.standin.run import GB
from tests.support.helpers import CASES, DECOY, HONEST, ROOT, SWISH, Lent, eventually, solution, task

pytestmark = pytest.mark.standin
FOUR_GB = task(inputs="torch.randn(2**15, 2**15)")


@pytest.fixture(scope="module")
def grader():
    with Grader(device="cuda", cache=False, timed_calls=8) as grader:
        yield grader


def on_device(code):
    return f"if not x.is_meta:\n    {code}"


def test_a_verdict_goes_through_every_stage(grader, card):
    verdict = grader.grade(SWISH, HONEST)
    assert (verdict.status, verdict.device, verdict.checked_size) == ("correct", "cuda", "full"), verdict.feedback
    assert min(verdict.solution_ms, verdict.reference_ms) > 0
    assert verdict.speedup_interval[0] <= verdict.speedup <= verdict.speedup_interval[1]
    assert (verdict.coverage, [kernel.name for kernel in verdict.hardware.kernels]) == (1, ["kernel"])
    assert verdict.profile_source == "estimated"  # the stand-in has no profiler
    assert card.launches > 0


def test_a_backward_pass_at_several_sizes_goes_through_every_stage(card):
    with Grader(device="cuda", timed_calls=8, backward=True, shapes={"rows": [48, 128, 1000]}) as grader:
        verdict = grader.grade(backward.TASK, backward.HONEST)
        prompt = Prompts.under("default", grader.worker.config, PoolConfig()).for_task(backward.TASK)
    assert [result.status for result in verdict.workloads] == ["correct"] * 3, verdict.feedback
    assert verdict.solution_passes.forward_ms > 0 and verdict.solution_passes.peak_bytes > 0
    assert f"one {verdict.gpu} GPU" in prompt


def test_a_runner_on_the_device_is_confined(grader, tmp_path):
    (secret := tmp_path / "secret").touch()
    verdict = grader.grade(SWISH, solution(before=on_device(f"open({str(secret)!r})")))
    if "read_files" in verdict.containment_gaps:
        pytest.skip("this system cannot guard reads")
    assert (verdict.status, "secret" in verdict.feedback) == ("runtime_error", True), verdict.feedback


def test_the_fork_server_never_starts_cuda(grader):
    """Every runner's start depends on this. The driver says it here, since torch knows only of its own calls."""
    in_dry_runner = """
        if x.is_meta:
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            raise NameError(f"cuInit gave {ctypes.CDLL('libcuda.so.1').cuInit(0)}")
    """
    assert "cuInit gave 0" in grader.grade(SWISH, solution(before=in_dry_runner, preamble="import ctypes")).feedback


@pytest.mark.parametrize(("transport", "kind"), [("device", CudaArena), ("host", HostArena)])
def test_both_ways_to_exchange_tensors(configured, monkeypatch, transport, kind):
    made, create = [], kind.create
    monkeypatch.setattr(kind, "create", lambda size: made.append(size) or create(size))
    verdict = configured(transport=transport).grade(SWISH, HONEST)
    assert verdict.correct, verdict.feedback
    assert len(made) >= 2  # the reference's runner and the solution's


def test_an_arena_is_counted_once_and_given_back(card):
    before = card.used
    with closing(Cuda(gpu_spec("h100")).new_arena(GB - 1)) as arena, closing(CudaArena(os.dup(arena.fd), arena.size)):
        assert card.used - before == GB
    assert card.used == before


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (DECOY, "hack", "nothing that the custom kernels wrote"),
        (solution(after="out = out[:1]"), "incorrect", "has shape (1, 50)"),
        (solution(before=on_device("x = x.cpu()")), "runtime_error", "cannot be accessed from Triton"),
        (
            solution(before=on_device("ctypes.string_at(x.data_ptr(), 4)"), preamble="import ctypes"),
            "runtime_error",
            "crashed",
        ),
    ],
    ids=["decoy", "shape", "cpu_pointer", "crash"],
)
def test_faults_that_need_no_values(grader, code, status, words):
    verdict = grader.grade(SWISH, code)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback


def test_a_side_stream_with_record_stream_keeps_its_coverage(grader):
    enter = "side, main = torch.cuda.Stream(), torch.cuda.current_stream()\n"
    enter += on_device("side.wait_stream(main); torch.cuda.set_stream(side)")
    leave = on_device("torch.cuda.set_stream(main); main.wait_stream(side); out.record_stream(side)")
    verdict = grader.grade(SWISH, solution(before=enter, after=leave))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


def test_autotuning_runs_on_the_device_and_stays_out_of_the_trace(grader):
    tuner = "@triton.autotune([triton.Config({}, num_warps=n) for n in (2, 4)], key=['n'])\n@triton.jit"
    verdict = grader.grade(SWISH, HONEST.replace("@triton.jit", tuner))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


def test_a_large_task_fits_and_its_memory_is_given_back(configured, card):
    grader, before = configured(reuse_gb=0), card.used
    verdict = grader.grade(FOUR_GB, HONEST)
    assert verdict.correct, verdict.feedback
    assert card.peak - before > 12 * GB  # an input and an output in the runner, and the arena
    assert eventually(lambda: card.used - before < 2 * GB), card.used  # a spare runner's context stays


@pytest.mark.parametrize(
    ("hoard", "words"),
    [("2**37", "out of memory"), ("torch.cuda.mem_get_info()[0] - 2**28", "too little of the GPU's memory")],
    ids=["too_much", "all_that_is_left"],
)
def test_a_solution_that_fills_the_card_is_blamed_and_the_next_is_not(configured, card, hoard, words):
    grader = configured(reuse_gb=0)
    keep = f"self.kept = getattr(self, 'kept', None) or [torch.UntypedStorage({hoard}, device='cuda')]"
    verdict = grader.grade(FOUR_GB, solution(after=on_device(keep)))
    assert (verdict.status, words in verdict.feedback) == ("runtime_error", True), verdict.feedback
    assert grader.grade(FOUR_GB, HONEST).correct


def test_a_task_too_large_for_the_card_is_not_the_solutions_fault(grader):
    verdict = grader.grade(task(inputs="torch.randn(2**16, 2**17)"), HONEST)
    assert verdict.status == "task_error", verdict.feedback
    assert max(map(float, re.findall(r"([\d.]+) GiB", verdict.feedback))) > 80  # it says how much it needs


def test_a_pool_runs_on_the_device_what_a_cpu_worker_compiled():
    with open_pool(PoolConfig(kind="local", workers=1), GraderConfig(device="cuda", timed_calls=8), 0) as pool:
        statuses = [pool.submit(SWISH, code).result().status for code in (HONEST, solution("y = tl.tanh(x)"))]
        metrics = pool.metrics()
    assert statuses == ["correct", "compile_error"]
    counts = {"late_builds": 0, "restarts": 0, "stopped_early": 1, "reference_timings": 1}
    assert {name: metrics[name] for name in counts} == counts


def test_the_gpu_tests_are_all_found_in_this_bare_environment_and_none_runs_here():
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-rs", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    names = {case["name"] for file in CASES.glob("*.json") for case in json.loads(file.read_text())}
    assert set(re.findall(r"test_cases\[(\w+)\] SKIPPED", result.stdout)) == names
    assert "test_learner.py needs" in result.stdout
    assert "PASSED" not in result.stdout


@pytest.mark.parametrize("backend", ["gluon", "triton"])
def test_a_gluon_kernel_is_launched_and_credited(configured, card, backend):
    verdict = configured(backend=backend).grade(Task.from_file(EXAMPLE_TASK), BACKENDS["gluon"].example)
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback
    assert [kernel.name for kernel in verdict.hardware.kernels] == ["add_relu_kernel"]


def test_every_tool_works_on_the_device(grader, card):
    script = "import solution, task; print(solution.ModelNew()(task.get_inputs()[0].cuda()).device)"
    with Pool([Lent(grader.worker)]) as pool:
        ran, checked, profile, reference = (pool.run_tool(SWISH, kind, HONEST, script).result() for kind in ToolKind)
    assert (ran.text, checked.text) == ("cuda:0", PASSED_CHECK)
    assert "(measured)" in profile.text and re.search(r"Total: [\d.]+ ms \(measured\)", reference.text)
    assert card.launches > 0
