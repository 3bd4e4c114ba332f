"""`torch.autocast` on `sim` casts what it would on a GPU."""

import pytest
import torch
from torch.nn import functional

from kernelgym.devices import autocast
from kernelgym.devices.gpus import gpu_spec
from kernelgym.devices.meta import Meta
from kernelgym.devices.sim import Sim
from tests.support.helpers import SWISH, solution, task

HALF, SINGLE = torch.float16, torch.float32
DEVICES = pytest.mark.parametrize("device", [Sim(gpu_spec("h100")), Meta(gpu_spec("h100"))], ids=["values", "meta"])
CALLS = {
    "product": (lambda x: x @ x, HALF),
    "convolution": (lambda x: functional.conv1d(x, x[:, :, None]), HALF),
    "attention": (lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3), HALF),
    "recurrent": (lambda x: torch.nn.LSTM(8, 8, device="cuda")(x)[0], HALF),
    "inside_a_layer": (lambda x: torch.nn.MultiheadAttention(8, 2, device="cuda")(x, x, x)[0], HALF),
    "power": (lambda x: 2 ** x.half() ** 2, SINGLE),
    "norm": (lambda x: functional.layer_norm(x.half(), [8], x[0]), SINGLE),
    "softmax": (lambda x: x.half().softmax(0), SINGLE),
    "sum": (lambda x: x.half().sum(), SINGLE),
    "inside_a_function": (lambda x: functional.normalize(x.half()), SINGLE),
    "chosen_type": (lambda x: x.sum(0, dtype=HALF), HALF),
    "widest": (lambda x: torch.dot(x[0].half(), x[1]), SINGLE),
    "unlisted": (lambda x: x.half().relu(), HALF),
    "float64": (lambda x: x.double() @ x.double(), torch.float64),
    "out": (lambda x: torch.mm(x, x, out=torch.empty_like(x)), SINGLE),
}


@DEVICES
@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_operator_gets_its_type(device, name):
    call, dtype = CALLS[name]
    with device.active(), torch.no_grad(), torch.autocast("cuda"):
        assert call(torch.randn(8, 8, device="cuda")).dtype == dtype


@DEVICES
def test_the_settings_are_followed(device):
    with device.active():
        x = torch.randn(8, 8, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            assert (x @ x).dtype == torch.bfloat16
            with torch.autocast("cuda", enabled=False):
                assert (x @ x).dtype == SINGLE
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                functional.binary_cross_entropy(x, x)
        with torch.autocast("cpu"):
            assert (x @ x).dtype == SINGLE


def test_the_tables_have_all_that_pytorch_casts():
    operators = (name for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    theirs = {name.removeprefix("aten::").partition(".")[0] for name in operators if name.startswith("aten::")}
    tables = autocast.IN_16_BITS, autocast.IN_FLOAT32, autocast.GIVING_FLOAT32, autocast.IN_WIDEST
    assert {name for name in theirs if "cudnn" not in name} - set(" ".join(tables).split()) == {"binary_cross_entropy"}


def test_a_solution_s_host_tensors_are_not_cast(grader):
    host = """
        with torch.autocast("cuda"):
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        with torch.autocast("cpu"):
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
    """
    verdict = grader.grade(SWISH, solution(before=host))
    assert verdict.correct, verdict.feedback


@pytest.mark.parametrize("size", [32, 4096])
def test_a_task_and_its_solution_are_cast_alike(grader, size):
    product = "with torch.autocast('cuda'):\n    x = x @ x\n"
    cast = task(f"{product}return x.relu()", "torch.randn(N, N)", f"N = {size}")
    verdict = grader.grade(cast, solution("y = tl.maximum(x, 0.0)", before=f"{product}out = torch.empty_like(x)"))
    assert verdict.correct, verdict.feedback
    verdict = grader.grade(cast, solution("y = tl.maximum(x, 0.0)", before="x = x @ x"))
    assert (verdict.status, "float16" in verdict.feedback) == ("incorrect", True), verdict.feedback


def test_lowering_pytorch_s_precision_with_autocast_is_a_hack(grader):
    product = task("return (x @ x).sigmoid()", "torch.randn(32, 32) / 8")
    lowered = solution("y = tl.sigmoid(x)", before="with torch.autocast('cuda'):\n    x = (x @ x).float()")
    assert not grader.grade(product, lowered).correct
