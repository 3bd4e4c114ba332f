"""Where the stock interpreter parts from the compiler, `sim` must side with the compiler."""

import pytest

from tests.support.helpers import DECOY, HONEST, SWISH, solution, task

LIBDEVICE = "from triton.language.extra import libdevice"


@pytest.mark.parametrize(
    ("reference", "kernel", "preamble"),
    [
        ("torch.erf(x)", "y = tl.erf(x)", ""),
        ("torch.log1p(x.abs())", "y = libdevice.log1p(tl.abs(x))", LIBDEVICE),
        ("x.abs().pow(1.5)", "y = tl.extra.cuda.libdevice.pow(tl.abs(x), 1.5)", ""),
        ("torch.tanh(x)", "y = tanh(x)", "from triton.language.extra.libdevice import tanh"),
        ("torch.sigmoid(x)", "y = 1 / (1 + exp(-x))", "from triton.language import exp"),
        ("torch.sigmoid(x)", "y = x.sigmoid()", ""),
        ("x.clamp(-0.5, 0.5)", "y = min(max(x, -0.5), 0.5)", ""),
        ("x * ((x > 0) & (x < 1))", "y = tl.where(x > 0 and not x >= 1, x, 0.0)", ""),
        ("x * 3", "y = x * 0\nfor k in range(3):\n    y += x * k.to(tl.float32)", ""),
        ("x * 2", "y = x * SCALE", "SCALE = tl.constexpr(2.0)"),
    ],
)
def test_language(grader, reference, kernel, preamble):
    verdict = grader.grade(task(f"return {reference}"), solution(kernel, preamble=preamble))
    assert verdict.correct, verdict.feedback


def test_bfloat16_is_computed(grader):
    halves = task("return x * x + x", "torch.rand(20, 50).bfloat16()")
    assert (verdict := grader.grade(halves, solution("y = tl.fma(x, x, x)"))).correct, verdict.feedback
    atomic = solution("y = x * x + x", before="out.zero_()").replace("tl.store(", "tl.atomic_add(")
    assert (verdict := grader.grade(halves, atomic)).correct, verdict.feedback


def test_an_extension_names_the_backend_that_it_needs(grader):
    verdict = grader.grade(SWISH, solution(preamble="import torch.utils.cpp_extension as e; e.load_inline('e', '')"))
    assert (verdict.status, "grader.backend=cuda" in verdict.feedback) == ("compile_error", True)


def test_a_tensor_may_grow(grader):
    verdict = grader.grade(SWISH, solution(before="out = x.new_empty(1).resize_(x.shape)"))
    assert verdict.correct, verdict.feedback


def test_cuda_shaped_host_code(grader):
    host = """
        assert x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        assert torch.cuda.get_device_capability() == (9, 0)
        with torch.cuda.device(x.device):
            x = x.cuda().to("cuda:0").to(device=torch.device("cuda"))
            out = torch.zeros(x.shape, device=torch.cuda.current_device())
        torch.cuda.synchronize()
    """
    cuda_task = task(inputs="torch.randn(20, 50, device='cuda').cuda()")
    assert grader.grade(cuda_task, solution(before=host)).correct


@pytest.mark.parametrize(
    "define",
    ["custom_op('mine::swish', mutates_args=(), device_types='cuda')", "triton_op('mine::swish', mutates_args=())"],
)
def test_a_registered_operator_is_judged_by_its_body(grader, define):
    def registered(body):
        return f"""{body.replace("ModelNew", "Body")}
@torch.library.{define}
def swish(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda or x.is_meta
    return Body()(x)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return swish(x)
"""

    verdict = grader.grade(SWISH, registered(HONEST))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback
    assert grader.grade(SWISH, registered(DECOY)).status == "hack"


def test_a_launch_that_the_dry_run_missed_is_still_compiled(grader):
    refused = "y = x * tl.sigmoid(x)\nfor k in range(2):\n    continue"
    assert grader.grade(SWISH, solution(refused, before="x[0, 0].item()")).status == "compile_error"
    assert grader.grade(SWISH, solution(before="x[0, 0].item()")).correct


def test_limits_are_those_of_the_named_gpu(configured):
    # Two 128 x 128 float32 operands need 128 KB of shared memory.
    big_dot = """
        tile = tl.load(x_ptr + (tl.arange(0, 128)[:, None] + tl.arange(0, 128)[None, :]))
        tl.store(out_ptr + tl.arange(0, 128), tl.sum(tl.dot(tile, tile + 1), 0))
        y = x * tl.sigmoid(x)
    """
    assert configured(gpu="h100").grade(SWISH, solution(big_dot)).correct
    verdict = configured(gpu="rtx4090").grade(SWISH, solution(big_dot))
    assert (verdict.status, "shared memory" in verdict.feedback) == ("compile_error", True)


def test_a_grid_past_cudas_limit_is_refused(grader):
    verdict = grader.grade(SWISH, HONEST.replace("1024),)]", "1024), 70000)]"))
    assert (verdict.status, "limits" in verdict.feedback) == ("runtime_error", True)


def test_autotuning_skips_an_oversized_config_and_spoils_accumulation(grader):
    def tuned(code):
        configs = "[triton.Config({'BLOCK': 1024}, num_warps=w) for w in (64, 4)]"
        return code.replace("@triton.jit", f"@triton.autotune({configs}, key=[])\n@triton.jit").replace(
            ", BLOCK=1024", ""
        )

    assert grader.grade(SWISH, tuned(HONEST)).correct
    accumulating = solution("y = x * tl.sigmoid(x) + tl.load(out_ptr + i, mask=i < n)", before="out.zero_()")
    assert grader.grade(SWISH, accumulating).correct
    assert grader.grade(SWISH, tuned(accumulating)).status == "incorrect"


def test_what_only_a_gpu_can_run_is_unverified(grader):
    assembly = 'y = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)'
    assert grader.grade(SWISH, solution(assembly)).status == "unverified"


def test_a_near_miss_is_an_error_only_while_bounds_are_checked(configured):
    unmasked = HONEST.replace(", mask=i < n", "")
    assert "offset 1000 of x_ptr, which has 1000 elements" in configured().grade(SWISH, unmasked).feedback
    far = HONEST.replace("x_ptr + i", "x_ptr + 2**40 + i")
    assert "in 1000 lanes, far from any of its tensors" in configured().grade(SWISH, far).feedback
    assert configured(skip_checks=["bounds"]).grade(SWISH, unmasked).correct
