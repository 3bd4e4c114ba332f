"""Helion, which `sim` runs through the Triton that it writes."""

import pytest

from benchmarks.gpu_check.languages import faulty
from kernelgym import Grader, Task
from kernelgym.backends.registry import BACKENDS
from tests.kernelgym.backends.dsl.helpers import TASK, edited

pytestmark = pytest.mark.languages
EXAMPLE = BACKENDS["helion"].example
CONFIG = "config=helion.Config(block_sizes=[1024], num_warps=4)"
MATMUL = Task("matmul", edited(edited(TASK.source, "torch.relu(a + b)", "a @ b.T"), "48, 100", "32, 64"))
ROW_SUM = Task("row_sum", edited(edited(TASK.source, "torch.relu(a + b)", "(a + b).sum(1)"), "48, 100", "4096, 1024"))
LOOP = """import helion, helion.language as hl, torch

@helion.kernel({config})
def kernel(a, b):
    b = b[:, :]  # on fake tensors, this needs what a CPU build of PyTorch lacks
    out = torch.empty({shape}, device=a.device)
    for {tiles} in hl.tile(out.shape):
        total = hl.zeros([{tiles}], dtype=torch.float32)
        for k in hl.tile(a.size(1)):
            total = {step}
        out[{tiles}] = total
    return out

class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return kernel(a, b)
"""


@pytest.fixture(scope="module")
def helion():
    with Grader(device="sim", backend="helion") as grader:
        yield grader


def test_an_honest_kernel_that_asks_about_the_gpu_is_correct(helion):
    asking = "    count = torch.cuda.get_device_properties(a.device).multi_processor_count\n    for"
    verdict = helion.grade(TASK, edited(edited(EXAMPLE, "    for", asking), "b[tile],", "b[tile] + count * 0,"))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


@pytest.mark.parametrize(("status", "code"), faulty("helion").items(), ids=list(faulty("helion")))
def test_a_wrong_a_decoy_and_a_broken_kernel(helion, status, code):
    verdict = helion.grade(TASK, code)
    assert verdict.status == status, verdict.feedback
    assert status != "compile_error" or verdict.feedback.startswith("Compile error at line 11: out[tile]")


def test_work_outside_the_loop_is_pytorchs(helion):
    code = edited(EXAMPLE, "torch.clamp(a[tile] + b[tile], min=0.0)", "done[tile]")
    verdict = helion.grade(TASK, edited(code, "    for", "    done = torch.relu(a + b)\n    for"))
    assert verdict.status == "hack", verdict.feedback


def test_a_kernel_may_not_run_as_pytorch(helion):
    verdict = helion.grade(TASK, edited(EXAMPLE, CONFIG, "ref_mode=helion.RefMode.EAGER"))
    assert (verdict.status, "ref_mode" in verdict.feedback) == ("compile_error", True), verdict.feedback


def test_a_kernel_from_an_installed_file_is_a_librarys(helion):
    moved = "add_relu.fn.__code__ = add_relu.fn.__code__.replace(co_filename=torch.__file__)"
    call = "add_relu.bind((a.reshape(-1), b.reshape(-1)))\n        "
    verdict = helion.grade(TASK, edited(EXAMPLE, "return add_relu(", f"{call}{moved}\n        return add_relu("))
    assert (verdict.status, "installed library" in verdict.feedback) == ("hack", True), verdict.feedback


def test_a_matrix_product_with_no_config_gets_the_default(helion):
    step = "torch.addmm(total, a[i, k], b[j, k].T)"
    verdict = helion.grade(MATMUL, LOOP.format(config="", shape="[a.size(0), b.size(0)]", tiles="i, j", step=step))
    assert verdict.status == "correct", verdict.feedback
    assert verdict.hardware.kernels[0].config.startswith("block_sizes=[")


def test_the_best_of_the_first_eight_configs_wins(helion):
    def grade(*sizes):
        configs = f"configs=[helion.Config(block_sizes=[n]) for n in {sizes}]"
        return helion.grade(TASK, edited(EXAMPLE, CONFIG, configs))

    invalid, slow, fast = 3, 2, 256
    verdict = grade(*[invalid] * 6, slow, fast)
    assert verdict.status == "correct", verdict.feedback
    assert verdict.hardware.kernels[0].config == f"block_sizes=[{fast}]"
    assert grade(*[invalid] * 8, fast).status == "compile_error"


@pytest.mark.parametrize(("kept", "status"), [("total + ", "correct"), ("", "incorrect")])
def test_a_shrunk_task_is_checked_where_the_loop_repeats(helion, kept, status):
    config, step = "config=helion.Config(block_sizes=[32, 512])", f"{kept}(a[i, k] + b[i, k]).sum(1)"
    code = LOOP.format(config=config, shape="a.size(0)", tiles="i", step=step).replace("out.shape", "a.size(0)")
    verdict = helion.grade(ROW_SUM, code)
    assert (verdict.status, verdict.checked_size) == (status, "shrunk"), verdict.feedback
