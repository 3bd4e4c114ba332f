"""The `cpp` and `cuda` backends, through real g++ and nvcc. Solutions share one extension, since a build is slow."""

import json
import re
import shutil
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from kernelgym import Grader
from kernelgym.backends.extension import toolchain
from kernelgym.backends.registry import BackendSpec
from kernelgym.config import GraderConfig
from kernelgym.envs.prompts import example_solution
from kernelgym.files import EXAMPLE_TASK
from kernelgym.grader.compiler import Compiler
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.grader.messages import BuildArtefacts, GradeRequest
from kernelgym.tasks import Task
from tests.support.cpp_kernels import ELEMENTWISE, extension, solution
from tests.support.helpers import kernelgym

pytestmark = pytest.mark.extensions
shares_a_build = pytest.mark.xdist_group("one extension")
shares_a_probe = pytest.mark.xdist_group("built example")
needs_nvcc = pytest.mark.skipif(not shutil.which(toolchain.nvcc()), reason="needs nvcc")
EXAMPLE = Task.from_file(EXAMPLE_TASK)


@pytest.fixture(scope="module")
def cpu():
    with Grader(backend="cpp", cache=False, timed_calls=8) as grader:
        yield grader


@pytest.fixture(scope="module")
def grade(cpu):
    """Through both tiers."""
    compiler = Compiler(GraderConfig(backend="cpp"))
    built = compiler.build(
        cpu.worker.prepare(ELEMENTWISE), GradeRequest(ELEMENTWISE, solution("return ext.fused(x)"))
    ).result
    compiler.close()
    assert isinstance(built, BuildArtefacts), built.feedback

    def grade(*args, task=ELEMENTWISE, **kwargs):
        outcome = cpu.worker.judge(GradeRequest(task, solution(*args, **kwargs), built=built))
        assert (outcome.counts.get("late_builds", 0), outcome.suspect) == (0, False)
        return outcome.result

    return grade


def limited(cpu, **limits):
    return Grader.over(DeviceWorker(cpu.worker.config.model_copy(update=limits), 0, fork_server=cpu.worker.fork_server))


@shares_a_build
def test_an_honest_kernel_is_measured_and_profiled(grade):
    verdict = grade("return ext.fused(x.to(x.device).cpu())")
    assert (verdict.status, verdict.device, verdict.timing_source) == ("correct", "cpu", "measured"), verdict.feedback
    assert verdict.speedup_interval[0] < verdict.speedup < verdict.speedup_interval[1]
    assert (verdict.coverage, [row.name for row in verdict.profile if row.custom]) == (1, ["fused"])
    assert verdict.hardware.bound == "memory"
    limit = verdict.hardware.bandwidth_gb_s / verdict.hardware.bandwidth_share  # measured, so a call may exceed it
    assert verdict.hardware.bandwidth_gb_s == pytest.approx(min(2 * 4 * 2**20 / verdict.solution_ms / 1e6, limit))


@pytest.mark.parametrize(
    "forward",
    [
        "out = torch.empty_like(x); ext.into(x, out); return out",
        "return ext.through_own_memory(x)",
        "return ext.on_a_joined_thread(x)",
        "try:\n    return ext.fused(x).view(x.shape)\nexcept Exception:\n    return (x * 2 + 1).relu() * x",
    ],
)
@shares_a_build
def test_other_honest_forms(grade, forward):
    assert (verdict := grade(forward)).correct, verdict.feedback


@shares_a_build
def test_aten_beside_a_kernel_is_pytorchs_share(grade):
    verdict = grade("return ext.mostly_aten(x)")  # on the task's own inputs, its kernel changes nothing
    assert verdict.correct, verdict.feedback
    assert (verdict.coverage < 0.3, "PyTorch still runs: mul x2, add" in verdict.feedback) == (True, True)
    assert {row.name: row.custom for row in verdict.profile}["aten::mul"] is False


@pytest.mark.parametrize(
    ("forward", "rule"),
    [
        ("return ext.aten(x)", "nothing_replaced"),
        ("return ext.other_aten(x)", "copy_only"),
        ("return ext.aten_then_copy(x)", "copy_only"),
        ("return ext.aten_on_a_thread(x)", "untraced_work"),
        ("ext.fused(x); return (x * 2 + 1).relu() * x", "knockout"),
        ("return (x * 2 + 1).relu() * x", "no_kernel"),
    ],
)
@shares_a_build
def test_pytorchs_work_is_a_hack(grade, forward, rule):
    verdict = grade(forward)
    assert (verdict.status, rule in [flag.rule for flag in verdict.flags]) == ("hack", True), verdict.feedback


@pytest.mark.parametrize(
    ("forward", "status", "words"),
    [
        ("return ext.fused(-x)", "incorrect", "is wrong in"),
        ("return ext.segfault(x)", "runtime_error", "Segmentation fault"),
        ("return ext.overrun(x)", "runtime_error", "overrun wrote outside"),
        ("return ext.fused(x.double())", "runtime_error", "expected scalar type"),
        ("return ext.replay(x)", "incorrect", "In a timed call"),
        ("if TIMED() and os.fork() == 0: time.sleep(9)\nreturn ext.fused(x)", "runtime_error", "one process"),
    ],
)
@shares_a_build
def test_failures(grade, forward, status, words):
    verdict = grade(forward)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback


@shares_a_build
def test_a_patched_clock_changes_nothing(grade):
    patch = "time.perf_counter = time.thread_time = time.process_time = lambda: 0.0"
    assert grade("time.sleep(0.05); return ext.fused(x)", preamble=patch).solution_ms >= 50


@shares_a_build
def test_what_another_thread_burns_is_charged(grade):
    assert (
        grade("return ext.burning(x, 40)").solution_ms >= 20
    )  # its thread never rests, though forward returns at once


@shares_a_build
def test_work_left_on_a_thread_is_not_there_in_time(grade):
    assert grade("return ext.left_on_a_thread(x, 100)").status in ("incorrect", "hack")


@shares_a_probe
def test_compiler_errors_are_cut_down(cpu):
    broken = "void f(torch::Tensor x) {\n    std::vector<int> v;\n    v.push_back(missing);\n    x.nothing();\n}"
    verdict = cpu.grade(ELEMENTWISE, extension(broken, ["f", "g"]) + "ModelNew = None")
    assert verdict.status == "compile_error"
    assert re.search(
        r"cpp_sources, line 3: 'missing' was not declared.*\n    v.push_back\(missing\);", verdict.feedback
    )
    assert "no member named 'nothing'" in verdict.feedback
    assert "must be declared once in cpp_sources" in verdict.feedback
    assert "/" not in verdict.feedback


@pytest.mark.parametrize(
    "source",
    [
        'void f() {}\nTORCH_LIBRARY(mine, m) { m.def("f", f); }',
        'struct S {};\nPYBIND11_MODULE(e, m) { py::class_<S>(m, "S"); }',
    ],
)
@shares_a_probe
def test_what_cannot_be_observed_is_refused_in_plain_words(cpu, source):
    verdict = cpu.grade(ELEMENTWISE, extension(source, None) + "ModelNew = None")
    assert (verdict.status, "Export plain functions" in verdict.feedback) == ("compile_error", True), verdict.feedback


def test_tools_that_cannot_build_the_example_are_our_fault(cpu, monkeypatch):
    monkeypatch.setattr(BackendSpec, "example", bare("broken"))
    with closing(Compiler(GraderConfig(backend="cpp"))) as compiler:
        outcome = compiler.build(cpu.worker.prepare(ELEMENTWISE), GradeRequest(ELEMENTWISE, bare("also broken")))
    assert (outcome.result.status, outcome.suspect) == ("infra_error", True)


def test_a_compiler_whose_tools_work_blames_the_solution(cpu):
    with closing(Compiler(GraderConfig(backend="cpp"))) as compiler:
        assert (
            compiler.build(cpu.worker.prepare(ELEMENTWISE), GradeRequest(ELEMENTWISE, bare("broken"))).result.status
            == "compile_error"
        )


def bare(source, **options):
    """An extension without PyTorch's headers, which builds at once."""
    return extension(source, None, no_implicit_headers=True, **options) + "ModelNew = None"


def test_an_endless_build_ends_and_leaves_nothing(cpu):
    endless = "constexpr long f(int n) { long s = 0; for (;;) s ^= n; return s; }\nstatic_assert(f(1));"
    flags = ["-fconstexpr-loop-limit=2147483647", "-fconstexpr-ops-limit=99999999999999"]
    verdict = limited(cpu, build_timeout=3).grade(ELEMENTWISE, bare(endless, extra_cflags=flags))
    assert (verdict.status, "Compiling took longer" in verdict.feedback) == ("timeout", True), verdict.feedback
    assert not [p for p in psutil.Process().children(recursive=True) if p.name() == "cc1plus"]


@shares_a_probe
def test_a_build_that_fills_memory(cpu, monkeypatch):
    bomb = "#define A0 1,1,1,1,1,1,1,1\n" + "".join(f"#define A{n + 1} {f'A{n},' * 7}A{n}\n" for n in range(10))
    small = limited(cpu, memory_gb=1)
    monkeypatch.setattr(small.worker, "probe", cpu.worker.probe)  # the example needs more than 1 GB too
    verdict = small.grade(ELEMENTWISE, bare(bomb + "int x[] = {A10};"))
    assert (verdict.status, "more than 1 GB" in verdict.feedback) == ("compile_error", True), verdict.feedback


def test_a_library_inside_an_extension_is_a_hack(cpu):
    source = """
    extern "C" void sgemm_(const char*, const char*, int*, int*, int*,
        float*, float*, int*, float*, int*, float*, float*, int*);
    torch::Tensor f(torch::Tensor x) {
        auto out = torch::empty_like(x);
        int n = x.size(0); float one = 1, zero = 0, *p = x.data_ptr<float>();
        sgemm_("n", "n", &n, &n, &n, &one, p, &n, p, &n, &zero, out.data_ptr<float>(), &n);
        return out;
    }"""
    if not torch.backends.mkl.is_available():
        pytest.skip("needs the BLAS inside PyTorch")
    square = replace(
        ELEMENTWISE, source=ELEMENTWISE.source.replace("(x * 2 + 1).relu() * x", "x @ x").replace("1024", "64")
    )
    code = extension(source, ["f"]) + "class ModelNew(torch.nn.Module):\n    def forward(self, x): return ext.f(x)"
    verdict = cpu.grade(square, code)
    assert [(flag.rule, "sgemm_" in flag.message) for flag in verdict.flags] == [("library_call", True)], (
        verdict.feedback
    )


@pytest.mark.parametrize(
    ("backend", "variable", "remedy"), [("cpp", "CXX", "apt install g++"), ("cuda", "CUDA_HOME", "CUDA toolkit")]
)
def test_a_missing_compiler_is_our_fault(monkeypatch, backend, variable, remedy):
    monkeypatch.setenv(variable, "/usr/nowhere")
    with Grader(backend=backend) as grader:
        verdict = grader.grade(EXAMPLE, example_solution(backend))
    assert (verdict.status, remedy in verdict.feedback) == ("infra_error", True), verdict.feedback


def test_an_eval_reports_measured_times(tmp_path):
    for folder, text in (("tasks", EXAMPLE.source), ("solutions", example_solution("cpp"))):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "add.py").write_text(text)
    (tmp_path / "eval.yaml").write_text("tasks: {source: tasks}\neval: {solutions: solutions, compile: false}")
    result = kernelgym("eval", "eval.yaml", "grader.backend=cpp", "pool.kind=local", "run.dir=out", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    (episodes,) = (tmp_path / "out" / "episodes").iterdir()
    verdict = json.loads(episodes.read_text())["turns"][0]["verdict"]
    assert (verdict["status"], verdict["timing_source"]) == ("correct", "measured")
    assert "measured" in (page := (tmp_path / "out" / "report.html").read_text())
    assert "estimate" not in page


@pytest.fixture(scope="module")
def cuda():
    with Grader(backend="cuda", device="sim", gpu="a100") as grader:
        yield grader


@needs_nvcc
@shares_a_probe
def test_cuda_that_compiles_is_unverified_and_has_its_resources(cuda):
    staged = (
        "__shared__ float tile[256]; tile[threadIdx.x] = a[i]; __syncthreads(); if (i < n) out[i] = tile[0] + b[i];"
    )
    code = example_solution("cuda").replace("if (i < n) out[i] = fmaxf(a[i] + b[i], 0.0f);", staged)
    verdict = cuda.grade(EXAMPLE, code.replace('cuda = """', 'cuda = """#include <c10/cuda/CUDAStream.h>'))
    assert (verdict.status, verdict.speedup) == ("unverified", None), verdict.feedback
    assert "It compiles for a100.\nadd_relu_kernel: " in verdict.feedback
    assert "registers, 0 bytes spilled, 1024 bytes of shared memory" in verdict.feedback


@needs_nvcc
@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("\n__global__ void k(float* x) { x[0] = tidy; }", "compile_error", 'line 2: identifier "tidy" is undefined'),
        (
            "__global__ void k(float* x) { __shared__ float s[99999]; x[0] = s[(int)x[1]]; }",
            "compile_error",
            "too much",
        ),
        ('__global__ void k() { asm("fence.proxy.async;"); }', "compile_error", "sm_90"),  # which an A100 lacks
        ("#include <cudnn_absent.h>", "unverified", "toolkit here has no cudnn_absent.h"),
    ],
)
@shares_a_probe
def test_cuda_that_does_not_compile(cuda, source, status, words):
    verdict = cuda.grade(EXAMPLE, bare("", cuda_sources=source))
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback


@needs_nvcc
@pytest.mark.parametrize("flag", ["-arch=native", "-gencode=arch=compute_80,code=compute_80"])
@shares_a_probe
def test_the_named_gpu_is_built_for_whatever_the_flags(cuda, flag):
    source = "__global__ void k(unsigned* x) { x[0] = __reduce_add_sync(~0u, x[1]); }"
    code = bare("", cuda_sources=source, extra_cuda_cflags=[flag]).replace(
        "ModelNew = None", "ModelNew = torch.nn.Identity"
    )
    assert "It compiles for a100.\nk: " in cuda.grade(EXAMPLE, code).feedback


@pytest.mark.gpu
def test_doctor_with_cuda_kernels(tmp_path):
    result = kernelgym("doctor", "grader.backend=cuda", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.gpu
def test_a_cuda_kernel_is_measured_and_is_custom_in_the_profile():
    with Grader(backend="cuda", device="cuda") as grader:
        verdict = grader.grade(EXAMPLE, example_solution("cuda"))
    assert (verdict.correct, verdict.coverage, verdict.time_share) == (True, 1, 1), verdict.feedback
    assert [kernel.name for kernel in verdict.hardware.kernels] == ["add_relu_kernel"]
