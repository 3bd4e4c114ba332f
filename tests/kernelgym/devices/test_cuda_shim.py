"""Host code on `sim` passes and fails as it would on a machine with a GPU."""

import pytest

from tests.support.helpers import HONEST, SWISH, solution, task

DESCRIPTOR = """
    tile = tl.make_tensor_descriptor(x_ptr, [n], [1], [BLOCK]).load([tl.program_id(0) * BLOCK])
    y = tile * tl.sigmoid(tile)
"""


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("out = torch.empty(1000).view(20, 50).float()", "out_ptr cannot be accessed"),
        ("out = torch.empty_like(x.cpu())", "out_ptr cannot be accessed"),
        ("out = torch.from_numpy(numpy.empty((20, 50), 'f'))", "out_ptr cannot be accessed"),
        ("out = torch.empty(20, 50); out.cuda()", "out_ptr cannot be accessed"),
        ("out = AT_IMPORT", "out_ptr cannot be accessed"),
        ("x = x * torch.ones(50)", "same device"),
    ],
)
def test_a_host_tensor_is_refused(grader, host, words):
    verdict = grader.grade(SWISH, solution(before=host, preamble="import numpy\nAT_IMPORT = torch.empty(20, 50)"))
    assert (verdict.status, words in verdict.feedback) == ("runtime_error", True), verdict.feedback


def test_every_way_onto_the_gpu_is_accepted(grader):
    host = """
        h = torch.zeros(20, 50)
        assert h.device.type == "cpu" and not h.T.is_cuda and not x[:1, :1].to("cpu").is_cuda
        with torch.device("cuda"):
            by_default = torch.empty(20, 50)
        layer = torch.nn.BatchNorm1d(4).to(device="cuda")
        moved = [
            h.cuda(), h.to(x.device), h.to(x), h.type_as(x), h.to(device=0), torch.as_tensor(h, device="cuda"),
            torch.empty_like(h, device=x.device), torch.empty_like(x).copy_(h), x.new_empty(20, 50), by_default,
            out * torch.tensor(2.0), out[torch.arange(20)], layer.running_mean, layer.weight, self.table,
            torch.as_tensor(out), torch.empty(20, 50, pin_memory=True),
        ]
        assert not h.is_cuda
        for tensor in (*moved, torch.empty(0)):
            kernel[(1,)](x, tensor, 0, BLOCK=1024)
    """
    init = "    def __init__(self):\n        super().__init__()\n        self.register_buffer('table', AT_IMPORT)\n"
    code = solution(before=host, preamble="AT_IMPORT = torch.zeros(3)")
    verdict = grader.grade(SWISH, code.replace("    def forward", f"{init}    def forward"))
    assert verdict.correct, verdict.feedback


def test_a_descriptor_made_in_a_kernel_needs_an_allocator(grader, configured):
    allocator = "triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device='cuda'))"
    assert (verdict := grader.grade(SWISH, solution(DESCRIPTOR, allocator))).correct, verdict.feedback
    assert "cpu tensor" in grader.grade(SWISH, solution(DESCRIPTOR, allocator.replace("cuda", "cpu"))).feedback
    verdict = grader.grade(task(inputs="torch.randn(N, N)", preamble="N = 4096"), solution(DESCRIPTOR))
    assert (verdict.status, "no allocator" in verdict.feedback) == ("runtime_error", True), verdict.feedback
    assert configured(gpu="a100").grade(SWISH, solution(DESCRIPTOR)).correct  # it compiles to plain loads there


def test_inductors_wrapper(grader):
    preamble = """
        from torch._C import _cuda_getCurrentRawStream as get_raw_stream
        from torch._C._dynamo.guards import _empty_strided_cuda, _reinterpret_tensor, assert_size_stride
        from torch._inductor.runtime import triton_helpers
    """
    host = """
        assert_size_stride(x, (20, 50), (50, 1))
        with torch.cuda._DeviceGuard(0):
            get_raw_stream(0)
            out = _reinterpret_tensor(_empty_strided_cuda((1000,), (1,), torch.float32), (20, 50), (50, 1), 0)
    """
    kernel = "y = x * tl.sigmoid(x) * (triton_helpers.max2(tl.where(i < n, x * 0 + 1, 0.0), 0))"
    verdict = grader.grade(SWISH, solution(kernel, host, preamble=preamble))
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


@pytest.mark.parametrize(("grid", "block"), [("grid(1000)", "XBLOCK"), ("grid(1000, 1)", "YBLOCK")])
def test_the_grid_of_older_inductor_code(grader, grid, block):
    code = solution(preamble="from torch._inductor.runtime.triton_heuristics import grid")
    code = code.replace("(triton.cdiv(x.numel(), 1024),)", grid).replace("BLOCK=1024", "BLOCK=256")
    code = code.replace("BLOCK", block).replace("program_id(0)", f"program_id({'XY'.index(block[0])})")
    verdict = grader.grade(SWISH, code)
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


def test_wrap_triton_changes_nothing(grader):
    wrapped = grader.grade(SWISH, HONEST.replace("kernel[", "torch.library.wrap_triton(kernel)["))
    assert (wrapped.status, wrapped.speedup) == ("correct", grader.grade(SWISH, HONEST).speedup), wrapped.feedback


def test_only_a_known_language_may_be_missing(grader):
    verdict = grader.grade(SWISH, solution(before="import taichi.math"))
    assert (verdict.status, "Taichi is not installed" in verdict.feedback) == ("unverified", True)
    assert "GPU" not in verdict.feedback
    assert grader.grade(SWISH, solution(preamble="import fast_kernels")).status == "compile_error"


GENERATED = '''
import torch
from torch._inductor.async_compile import AsyncCompile

async_compile = AsyncCompile()
swish = async_compile.triton("swish", """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={"x": 1024},
    filename=__file__,
    triton_meta={
        "signature": {"in_ptr0": "*fp32", "out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32),
        "constants": {},
        "configs": [{}],
    },
    inductor_meta={"grid_type": "Grid1D", "kernel_name": "swish", "mutated_arg_names": []},
)
@triton.jit
def swish(in_ptr0, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    x0 = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:]
    tmp0 = tl.load(in_ptr0 + x0, x0 < xnumel)
    tl.store(out_ptr0 + x0, tmp0 * tl.sigmoid(tmp0), x0 < xnumel)
""", device_str="cuda")
async_compile.wait(globals())

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        swish.run(x, out, 1000, stream=0)
        return out
'''


def test_a_whole_module_from_inductor(grader):
    verdict = grader.grade(SWISH, GENERATED)
    assert (verdict.status, verdict.coverage) == ("correct", 1), verdict.feedback


@pytest.mark.slow
def test_torch_compile_is_still_pytorchs_work(grader):
    assert not grader.grade(SWISH, solution(after="out = torch.compile(lambda x: x * x.sigmoid())(x)")).coverage
