"""CuTe DSL: compiled on `sim`, and traced as on a GPU."""

import pytest

from benchmarks.gpu_check.languages import faulty
from kernelgym import Grader
from kernelgym.backends.registry import BACKENDS
from kernelgym.grader.compiler import Compiler, artefacts_of
from kernelgym.grader.messages import GradeRequest
from rewards.verdict import Status
from tests.kernelgym.backends.dsl.helpers import A_LIBRARYS, OWN, TASK, edited, traced

pytestmark = pytest.mark.languages
EXAMPLE = BACKENDS["cute"].example
CALL = "self.compiled[key](*tensors)"
DIRECT = edited(EXAMPLE, CALL, "add_relu(*tensors)")
ON_A_DEVICE = edited(EXAMPLE, CALL, "self.compiled[key].to(None)(*tensors)")
# TVM's FFI takes a parameter as it is.
THROUGH_FFI = edited(EXAMPLE, "x.detach().contiguous().view(-1)", "nn.Parameter(x.view(-1)), enable_tvm_ffi=True")
THROUGH_FFI = edited(THROUGH_FFI, "add_relu, *tensors", 'add_relu, *tensors, options="--enable-tvm-ffi"')
POINTERS = """
import cutlass

@cute.jit
def from_pointers(a: cute.Pointer, b: cute.Pointer, out: cute.Pointer):
    layout = cute.make_layout(4800)
    add_relu(cute.make_tensor(a, layout), cute.make_tensor(b, layout), cute.make_tensor(out, layout))

class ModelNew(nn.Module):
    def forward(self, a, b):
        out = torch.empty_like(a)
        from_pointers(*(cute.runtime.make_ptr(cutlass.Float32, x.data_ptr()) for x in (a, b, out)))
        return out
"""


@pytest.fixture(scope="module")
def cute():
    with Grader(device="sim", backend="cute") as grader:
        yield grader


@pytest.mark.parametrize("code", [EXAMPLE, DIRECT, ON_A_DEVICE, EXAMPLE + POINTERS, THROUGH_FFI], ids=range(5))
def test_a_kernel_that_compiles_is_unverified(cute, code):
    verdict = cute.grade(TASK, code)
    assert verdict.status == "unverified"
    assert all(words in verdict.feedback for words in ("It compiles for h100", "add_relu_kernel", " registers"))
    assert "failed" not in verdict.feedback


@pytest.mark.parametrize(
    ("code", "start", "words"),
    [
        (faulty("cute")[Status.COMPILE_ERROR], "Compile error at line 14: out[at]", "'nought' is not defined"),
        (edited(EXAMPLE, "total = a[at] + b[at]", "return"), "Compile error at line 13: return", "Early exit"),
        (edited(EXAMPLE, "x.detach().contiguous().view(-1)", "nn.Parameter(x)"), "Compile error at line 29", "detach"),
        (edited(EXAMPLE, "cute.compile", "cute.build"), "Compile error at line 32", "no attribute 'build'"),
    ],
    ids=["name", "early return", "parameter", "attribute"],
)
def test_an_error_is_short_and_names_its_line(cute, code, start, words):
    feedback = cute.grade(TASK, code).feedback
    assert (feedback.startswith(start), words in feedback, len(feedback) < 500) == (True, True, True), feedback


def test_a_question_for_the_driver_is_no_fault_of_the_solution(cute):
    asking = edited(EXAMPLE, "    add_relu_kernel(a, b", "    cutlass.utils.HardwareInfo()\n    add_relu_kernel(a, b")
    verdict = cute.grade(TASK, "import cutlass.utils\n" + asking)
    assert (verdict.status, "HardwareInfo" in verdict.feedback) == ("unverified", True), verdict.feedback


@pytest.mark.parametrize(("gpu", "target"), [("a100", b"sm_80"), ("b200", b"sm_100a")])
def test_a_compiler_hands_on_code_for_the_named_gpu(cute, gpu, target):
    config = cute.worker.config.model_copy(update={"gpu": gpu})
    worker = type(cute.worker)(config, 0, fork_server=cute.worker.fork_server)
    built = Compiler(config, worker.fork_server).build(worker.prepare(TASK), GradeRequest(TASK, EXAMPLE)).result
    worker.referees.clear()
    assert [target in data for name, data in artefacts_of(built).items() if name.endswith(".mlirbc")] == [True]


def test_each_way_to_launch_is_traced(tmp_path):
    assert traced("cute", tmp_path, EXAMPLE, DIRECT, ON_A_DEVICE, EXAMPLE + POINTERS) == [OWN] * 4 + [A_LIBRARYS]
