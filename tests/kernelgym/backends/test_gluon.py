"""Gluon, which `sim` compiles and cannot run, and the registry that declares it."""

import subprocess
import sys

import pytest

from kernelgym import Grader, Task
from kernelgym.backends.registry import BACKENDS
from kernelgym.envs.prompts import Prompts
from kernelgym.files import EXAMPLE_TASK
from tests.support.helpers import ROOT

TASK, GLUON = Task.from_file(EXAMPLE_TASK), BACKENDS["gluon"].example
LARGE = Task("large", TASK.source.replace("48, 100", "4096, 4096"))
TUNED = GLUON.replace(
    "@gluon.jit", "@triton.autotune([triton.Config({'BLOCK': n}) for n in (512, 1024)], [])\n@gluon.jit"
)


@pytest.mark.parametrize("backend", ["gluon", "triton"])
@pytest.mark.parametrize("task", [TASK, LARGE], ids=["small", "large"])
class TestOnSim:
    @pytest.mark.parametrize("code", [GLUON, TUNED.replace(", BLOCK=1024, num_warps=4", "")], ids=["plain", "tuned"])
    def test_a_kernel_that_compiles_is_unverified(self, configured, backend, task, code):
        verdict = configured(backend=backend).grade(task, code)
        assert (verdict.status, "It compiles for h100" in verdict.feedback) == ("unverified", True), verdict.feedback

    def test_a_layout_that_does_not_fit_the_warps_is_a_compile_error(self, configured, backend, task):
        verdict = configured(backend=backend).grade(task, GLUON.replace("num_warps=4", "num_warps=8"))
        assert verdict.status == "compile_error", verdict.feedback

    def test_a_compile_error_names_its_line(self, configured, backend, task):
        verdict = configured(backend=backend).grade(task, GLUON.replace("gl.maximum", "gl.biggest"))
        assert verdict.feedback.startswith("Compile error at line 15: gl.store("), verdict.feedback


def test_the_gluon_backend_passes_its_probe_and_reports_registers(configured):
    grader = configured(backend="gluon")
    assert grader.worker.probe() is None
    assert "add_relu_kernel" in grader.grade(TASK, GLUON).feedback


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gluon", "triton"])
def test_gluon_runs_on_a_gpu(backend):
    with Grader(device="cuda", backend=backend) as grader:
        statuses = [grader.grade(LARGE, code).status for code in (GLUON, GLUON.replace("a + b", "a - b"))]
    assert statuses == ["correct", "incorrect"]


@pytest.mark.parametrize("spec", BACKENDS.values(), ids=BACKENDS)
def test_each_backend_is_prompted_with_its_language_and_example(spec):
    prompt = Prompts(backend=spec.name).for_task(TASK)
    assert all(part in prompt for part in (f"{spec.language} kernels", spec.instructions, spec.example.strip()))


def test_the_registry_needs_no_torch():
    script = "import sys; sys.modules.update(torch=None, triton=None); import kernelgym.backends.registry"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
