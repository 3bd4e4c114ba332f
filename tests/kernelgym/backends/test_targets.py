"""Blackwell and AMD's GPUs on `sim`, through the real compiler and in the real sandbox."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.hip import libdevice as hip
from triton.runtime import OutOfResources

from kernelgym import UserError
from kernelgym.backends.base import OutOfBoundsError, UnsupportedError
from kernelgym.backends.triton.counter import WorkCounter
from kernelgym.backends.triton.interpreter import Interpreter
from kernelgym.backends.triton.memory import Memory, MetaMemory
from kernelgym.backends.triton.target import check_resources, checked_grid
from kernelgym.config import GraderConfig
from kernelgym.devices.cpu import this_core
from kernelgym.devices.cuda import describe
from kernelgym.devices.estimate import estimate_ms
from kernelgym.devices.gpus import gpu_spec, known_gpus
from kernelgym.devices.select import resolve_device
from rewards.evidence import Launch, Op, OpKind
from tests.kernelgym.backends.test_tf32 import PRODUCT, product
from tests.kernelgym.devices.test_cuda_shim import GENERATED
from tests.support.helpers import HONEST, SWISH, solution, task

slow = pytest.mark.slow


def launched_with(options, code=HONEST):
    return code.replace("BLOCK=1024", f"BLOCK=1024, {options}")


@pytest.fixture(scope="module")
def interpret():
    interpreter = Interpreter()

    def run(gpu, kernel, **arguments):
        interpreter.imitate(gpu_spec(gpu))
        counter = WorkCounter((1, 1, 1))
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        interpreter.run(kernel, arguments, counter, Memory(tensors, list, counter, True))
        return counter.work(Launch())

    yield run
    interpreter.imitate(gpu_spec("h100"))  # all interpreters share one builder


@pytest.mark.parametrize(
    ("gpu", "facts"),
    [
        pytest.param("b200", ("cuda", 100, 32, (10, 0), False), marks=slow),
        pytest.param("mi300x", ("hip", "gfx942", 64, (9, 4), True), marks=slow),
        ("mi350x", ("hip", "gfx950", 64, (9, 5), True)),
    ],
)
def test_a_solution_sees_its_gpu(configured, gpu, facts):
    host = f"""
        target, card = triton.runtime.driver.active.get_current_target(), torch.cuda.get_device_properties(0)
        arch = card.gcnArchName.split(":")[0] if torch.version.hip else target.arch
        assert (target.arch, target.warp_size) == (arch, card.warp_size)
        assert (target.backend, arch, card.warp_size, (card.major, card.minor), bool(torch.version.hip)) == {facts}
    """
    kernel = f"y = x * (0.5 + 0.5 * libdevice.tanh(x / 2))\nif tl.target_info.is_hip() != {facts[-1]}:\n    y = x"
    code = solution(kernel, before=host, preamble="from triton.language.extra import libdevice")
    verdict = configured(gpu=gpu).grade(SWISH, code)
    assert verdict.correct, verdict.feedback


@slow
def test_amds_launch_options_work_only_there(configured):
    code = launched_with("waves_per_eu=2, matrix_instr_nonkdim=16, kpack=2")
    assert configured(gpu="mi300x").grade(SWISH, code).correct
    verdict = configured(gpu="b200").grade(SWISH, code)
    assert (verdict.status, "waves_per_eu" in verdict.feedback) == ("compile_error", True)


def assembly(text, constraints):
    return solution(f'y = tl.inline_asm_elementwise("{text}", "{constraints}", [x], tl.float32, True, 1)')


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        (assembly("tanh.approx.f32 $0, $1;", "=f,f"), "compile_error", "PTX"),
        pytest.param(assembly("mov.b32 $0, $1;", "=r,r"), "compile_error", "PTX", marks=slow),
        pytest.param(assembly("v_exp_f32 $0, $1 ; mov.b32", "=v,v"), "unverified", "inline assembly", marks=slow),
        pytest.param(launched_with("num_warps=32"), "compile_error", "Required: 2048", marks=slow),
        pytest.param(launched_with("maxnreg=64"), "compile_error", "maxnreg", marks=slow),
        pytest.param(solution("y = tl.extra.cuda.libdevice.tanh(x)"), "compile_error", "__nv_tanhf", marks=slow),
    ],
    ids=["ptx-constraint", "ptx-instruction", "amd-assembly", "threads", "maxnreg", "cuda-libdevice"],
)
def test_what_amd_refuses(configured, code, status, words):
    verdict = configured(gpu="mi350x").grade(SWISH, code)
    assert (verdict.status, words in verdict.feedback) == (status, True), verdict.feedback


@triton.jit
def _residues(x_ptr, out_ptr):
    x, square = tl.load(x_ptr), tl.load(x_ptr + 1)
    tl.store(out_ptr, x * x - square)
    tl.store(out_ptr + 1, square - x * x)
    tl.store(out_ptr + 2, x * x + -x * x)


@pytest.mark.parametrize(("gpu", "residue"), [("mi350x", 2.0**-26), ("h100", 0.0)])
def test_amd_does_not_round_a_product_that_goes_into_a_sum(interpret, gpu, residue):
    x, out = torch.tensor([1 + 2.0**-13, 1 + 2.0**-12]), torch.ones(3)
    interpret(gpu, _residues, x_ptr=x, out_ptr=out)
    assert out.tolist() == [residue, -residue, -residue]


@slow
@pytest.mark.parametrize(("fusion", "status"), [(True, "incorrect"), (False, "correct")])
def test_a_launch_may_switch_fusion_off(configured, fusion, status):
    code = launched_with(f"enable_fp_fusion={fusion}", solution("y = x * x - x"))
    grader = configured(gpu="mi350x", protocol="kernelbench", atol=0, rtol=0)
    assert grader.grade(task("return x * x - x"), code).status == status


@triton.jit
def _assembled(x_ptr, out_ptr, TEXT: tl.constexpr):
    x, y = tl.load(x_ptr), tl.load(x_ptr + 1)
    tl.store(out_ptr, tl.inline_asm_elementwise(TEXT, "=v,v,v", [x * x, y], tl.float32, True, 1) - y)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("v_mov_b32 $0, $1", 0.0), ("v_sub_f32_e32 $0, $2, $1;", -1 - 2.0**-12), ("v_fma_f32 $0, $1, $2, $2", 1 + 2**-11)],
)
def test_amds_basic_instructions_run_and_stop_fusion(interpret, text, expected):
    x, out = torch.tensor([1 + 2.0**-13, 1 + 2.0**-12]), torch.ones(1)
    interpret("mi350x", _assembled, x_ptr=x, out_ptr=out, TEXT=text)
    assert out.item() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "text", ["v_mov_b32 $0, $1 ;\nv_add_f32 $0, $0, $2", "v_mul_f32 $0, -$1, $2", "v_mov_b32 $0, $3"]
)
def test_other_assembly_is_not_guessed_at(interpret, text):
    with pytest.raises(UnsupportedError, match="inline assembly"):
        interpret("mi350x", _assembled, x_ptr=torch.ones(2), out_ptr=torch.ones(1), TEXT=text)


@triton.jit
def _read_at(x_ptr, out_ptr, at):
    tl.store(out_ptr, tl.load(x_ptr + at))


@pytest.mark.parametrize("at", [-2, 5])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_reading_an_empty_tensor_faults_even_if_bounds_are_not_checked(device, at):
    def read(x):
        tensors, counter = {"x_ptr": x, "out_ptr": torch.ones(1, device=device)}, WorkCounter((1, 1, 1))
        memory = Memory(tensors, list, counter, False) if device == "cpu" else MetaMemory(tensors, counter, False)
        Interpreter().run(_read_at, {**tensors, "at": at}, counter, memory)

    read(torch.ones(4, device=device))
    with pytest.raises(OutOfBoundsError, match=f"offset {at} of x_ptr, which has 0 elements"):
        read(torch.ones(8, device=device)[:0])


@slow
def test_registers_and_spills_come_from_amds_binary(configured):
    sums = task("return x.softmax(-1)", "torch.randn(2, 8192)")
    code = solution("e = tl.exp(x - tl.max(x))\ny = e / tl.sum(e)").replace("1024", "8192")
    grader = configured(gpu="mi300x")
    (roomy,), (tight,) = (
        grader.grade(
            sums, code.replace("BLOCK=8192", f"BLOCK=8192, num_warps=2, waves_per_eu={waves}")
        ).hardware.kernels
        for waves in (1, 8)
    )
    assert (roomy.spill_bytes, tight.spill_bytes > 0) == (0, True)
    assert tight.registers == 512 // 8 < roomy.registers


@slow
@pytest.mark.parametrize(("gpu", "passes"), [("b200", False), ("mi300x", False), ("mi350x", True)])
def test_a_default_dot_meets_a_tight_tolerance_only_without_tf32(configured, gpu, passes):
    verdict = configured(gpu=gpu, protocol="kernelbench", atol=1e-3, rtol=1e-3).grade(PRODUCT, product())
    assert verdict.status == ("correct" if passes else "incorrect"), verdict.feedback


@slow
@pytest.mark.parametrize("gpu", ["b200", "mi350x"])
def test_a_large_task_is_shrunk_and_estimated(configured, gpu):
    large = task(inputs="torch.randn(N, N)", preamble="N = 8192")
    verdict = configured(gpu=gpu).grade(large, HONEST)
    assert (verdict.status, verdict.checked_size) == ("correct", "shrunk"), verdict.feedback
    assert 0.5 < verdict.hardware.bandwidth_gb_s / gpu_spec(gpu).bandwidth_gb_s < 1


def test_limits():
    kernel = SimpleNamespace(shared=100 * 1024, num_warps=16)
    check_resources(kernel, gpu_spec("mi350x"))
    with pytest.raises(OutOfResources, match="shared memory"):
        check_resources(kernel, gpu_spec("mi300x"))
    with pytest.raises(OutOfResources, match="tensor memory"):
        check_resources(SimpleNamespace(shared=0, num_warps=4, tmem_size=1024), gpu_spec("b200"))
    for grid, takes, refuses in (((2**24,), "b200", "mi300x"), ((1, 65536), "mi300x", "b200")):
        checked_grid(grid, 4, gpu_spec(takes))
        with pytest.raises(ValueError, match="limits"):
            checked_grid(grid, 4, gpu_spec(refuses))


@triton.jit
def square(x_ptr, out_ptr):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(out_ptr + i, tl.dot(tl.load(x_ptr + i), tl.load(x_ptr + i)))


@pytest.mark.parametrize(("gpu", "exact"), [("mi350x", True), ("mi300x", False), ("b200", False)])
def test_a_float32_dot_is_cut_to_tf32_where_the_gpu_has_it(interpret, gpu, exact):
    x, out = torch.eye(32) * (1 + 2**-11), torch.empty(32, 32)
    work = interpret(gpu, square, x_ptr=x, out_ptr=out)
    assert (out[0, 0].item(), work.tensor_flops) == (((1 + 2**-11) ** 2, 0) if exact else (1, 2 * 32**3))


def test_a_float8_that_the_gpu_lacks_is_priced_as_float16(interpret):
    x, out = torch.eye(32).to(torch.float8_e4m3fn), torch.empty(32, 32)
    emulated, native = (interpret(gpu, square, x_ptr=x, out_ptr=out).tensor_flops for gpu in ("mi300x", "mi350x"))
    assert emulated == 2 * native > 0


def test_without_tf32_only_float32_products_lose_the_tensor_cores():
    def ms(gpu, bits):
        op = Op("mm", OpKind.TORCH, tensor_flops=10**13, matmul_bits=bits, category="matmul")
        return estimate_ms(op, gpu_spec(gpu))

    assert ms("mi300x", 19) == ms("mi300x", 16) > ms("mi350x", 16)
    assert ms("mi350x", 19) == pytest.approx(8 * ms("mi350x", 16), rel=0.01)


@triton.jit
def elementwise(x_ptr, out_ptr, N: tl.constexpr, F: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, N), F(tl.load(x_ptr + tl.arange(0, N))))


@triton.jit
def same(x):
    return x


@triton.jit
def amds_own(x):
    return libdevice.fast_tanhf(x) + hip.pow(x, 3) + hip.j0(x) + libdevice.ilogb(x) + hip.fast_dividef(hip.erf(x), x)


def test_amds_libdevice(interpret):
    x, out = torch.linspace(0.1, 3, 16), torch.empty(16)
    interpret("mi350x", elementwise, x_ptr=x, out_ptr=out, N=16, F=amds_own)
    torch.testing.assert_close(out, x.tanh() + x**3 + torch.special.bessel_j0(x) + x.log2().floor() + x.erf() / x)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz])
def test_fnuz_converts_as_pytorch_does_and_saturates(interpret, dtype):
    codes, values = torch.arange(256).byte().view(dtype), torch.empty(256)
    interpret("mi300x", elementwise, x_ptr=codes, out_ptr=values, N=256, F=same)
    torch.testing.assert_close(values, codes.float(), rtol=0, atol=0, equal_nan=True)

    x, out, most = torch.cat([values * 1.0625, values * -0.3]), torch.empty(512, dtype=dtype), torch.finfo(dtype).max
    interpret("mi300x", elementwise, x_ptr=x, out_ptr=out, N=512, F=same)
    assert torch.equal(out.view(torch.uint8), x.clamp(-most, most).to(dtype).view(torch.uint8))


MICROSCALED = task(
    """
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=x.device)
    codes = torch.stack([x % 16, x // 16], -1).flatten(1).long()
    scales = (x[:, :4] % 4).float().sub(2).exp2().repeat_interleave(32, 1)
    values = torch.cat([sizes, -sizes])[codes] * scales
    return values @ values.T
    """,
    "torch.randint(0, 256, (128, 64), dtype=torch.uint8)",
)
DOT_SCALED = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, out):
    i = tl.arange(0, 128)
    packed = tl.load(x + i[:, None] * 64 + tl.arange(0, 64)[None, :])
    scales = (tl.load(x + i[:, None] * 64 + tl.arange(0, 4)[None, :]) % 4 + 125).to(tl.uint8)
    tl.store(out + i[:, None] * 128 + i[None, :], tl.dot_scaled(packed, scales, "e2m1", packed.T, scales, "e2m1"))

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty(128, 128, device=x.device)
        kernel[(1,)](x, out)
        return out
"""


@slow
@pytest.mark.parametrize(("gpu", "status"), [("b200", "correct"), ("mi350x", "correct"), ("h100", "unverified")])
def test_a_product_of_float4(configured, gpu, status):
    verdict = configured(gpu=gpu).grade(MICROSCALED, DOT_SCALED)
    assert verdict.status == status, verdict.feedback


@pytest.mark.parametrize(
    ("dtype", "gpus"),
    [
        ("float8_e4m3fn", {"h100", "h200", "b200", "l40s", "rtx4090", "mi350x"}),
        ("torch.float8_e4m3fnuz", {"mi300x"}),
        ("float4_e2m1fn_x2", {"b200", "mi350x"}),
        ("bfloat16", set(known_gpus())),
    ],
)
def test_which_gpus_have_a_type(dtype, gpus):
    assert {name for name, gpu in known_gpus().items() if not gpu.lacks(dtype)} == gpus
    assert not this_core().lacks(dtype)


@pytest.mark.parametrize("backend", ["cuda", "gluon"])
def test_nvidias_languages_are_refused_for_amd_in_the_config(backend):
    GraderConfig(backend=backend, gpu="b200")
    with pytest.raises(ValueError, match="mi350x, an AMD GPU"):
        GraderConfig(backend=backend, gpu="MI350X")


def test_a_real_b200_is_described_whatever_the_config_names():
    properties = SimpleNamespace(
        name="NVIDIA B200",
        major=10,
        minor=0,
        multi_processor_count=148,
        shared_memory_per_block_optin=232448,
        L2_cache_size=126 * 2**20,
        total_memory=182631 * 2**20,
        memory_clock_rate=3_996_000,
        memory_bus_width=7680,
    )
    gpu = describe(properties, gpu_spec("mi300x"))
    assert (gpu.arch, gpu.tf32_tflops, gpu.lacks("float4_e2m1fn_x2")) == (100, gpu_spec("b200").tf32_tflops, False)
    properties.name = "NVIDIA B300"
    assert describe(properties, gpu_spec("mi300x")).warp_size == 32


def test_a_real_amd_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    assert resolve_device(GraderConfig(device="sim"), 1).device == "sim"
    with pytest.raises(UserError, match="ROCm"):
        resolve_device(GraderConfig(), 1)


@slow
def test_a_whole_module_from_inductor_runs_for_amd(configured):
    verdict = configured(gpu="mi350x").grade(SWISH, GENERATED)
    assert verdict.correct, verdict.feedback
