"""What the `cuda` device does around a timed call. No test here depends on how long anything takes."""

import pytest

from kernelgym import Grader
from kernelgym.config import GraderConfig, GradingConfig
from kernelgym.devices.cuda import Stopwatch
from kernelgym.devices.select import open_device
from kernelgym.doctor.findings import Result
from kernelgym.doctor.probes import KernelProbes
from kernelgym.grader.compiler import Compiler, artefacts_of
from kernelgym.grader.messages import GradeRequest
from tests.support.helpers import HONEST, SWISH, solution

pytestmark = pytest.mark.standin


@pytest.fixture(scope="module")
def grader():
    with Grader(device="cuda", cache=False, timed_calls=3) as grader:
        yield grader


@pytest.mark.parametrize(("protocol", "between"), [("strict", ["wait"]), ("drkernel", ["wait"]), ("kernelbench", [])])
def test_only_kernelbench_launches_while_the_flush_runs(protocol, between):
    device, steps = open_device(GraderConfig(device="cuda", protocol=protocol)), []
    watch = Stopwatch(device)
    watch.synchronize, watch.flush_l2 = lambda: steps.append("wait"), lambda: steps.append("flush")
    watch.time(lambda: steps.append("call"))
    assert steps == ["wait", "flush", *between, "call", "wait", "wait"]


def test_with_no_profiler_the_verdict_and_the_doctor_say_that_the_profile_is_estimated():
    probes = KernelProbes(GradingConfig(grader=GraderConfig(device="cuda", timed_calls=3)))
    try:
        wanted = ("honest kernel", "profiler")
        findings = {name: check() for name, check in probes.checks() if name in wanted}
    finally:
        probes.close()
    assert (probes.honest.timing_source, probes.honest.profile_source) == ("measured", "estimated")
    assert (findings["profiler"].result, "estimates" in findings["profiler"].found) == (Result.NOTE, True)


def test_the_compile_stage_builds_the_launcher_that_the_gpu_loads(grader):
    compiler = Compiler(grader.worker.config)
    try:
        built = compiler.build(grader.worker.prepare(SWISH), GradeRequest(SWISH, HONEST)).result
    finally:
        compiler.close()
    no_gcc = "import triton.runtime.build; triton.runtime.build._build = None"
    code = HONEST + no_gcc  # at the end, since Triton's key has the kernel's line
    verdict = grader.worker.judge(GradeRequest(SWISH, code, built=built)).result
    assert verdict.correct, verdict.feedback
    assert sum("__triton_launcher" in name for name in artefacts_of(built)) == 1


def test_a_failed_graph_capture_is_explained(grader):
    capture = "if not x.is_meta:\n    with torch.cuda.graph(torch.cuda.CUDAGraph()):\n        x + 1"
    verdict = grader.grade(SWISH, solution(before=capture))
    assert (verdict.status, "Graphs cannot be captured" in verdict.feedback) == ("runtime_error", True)
