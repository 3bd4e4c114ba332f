"""The stand-in itself: a test that passes on it means little unless it refuses what a GPU refuses."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from kernelgym.runner import gpu_files
from tests.standin.run import GB

pytestmark = pytest.mark.standin


def test_processes_share_the_cap_and_a_killed_ones_memory_comes_back(card):
    card.reset(gb=8)
    before = card.used
    script = (
        "import ctypes as c; c.CDLL('libcuda.so.1').cudaMalloc(c.byref(c.c_void_p()), c.c_long(5 << 30)); input('.')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.read(1)
        assert card.used - before == 5.5 * GB  # with its context
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(4 * GB, dtype=torch.uint8, device="cuda")
        other.kill()
    assert (card.used, card.peak) == (before, before + 5.5 * GB)
    torch.empty(4 * GB, dtype=torch.uint8, device="cuda")
    assert card.used == before + 4 * GB


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_cuda_fails_in_a_child_that_was_forked_after_it_started():
    assert gpu_files.start_cuda() == f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    if (child := os.fork()) == 0:
        os._exit(len(gpu_files.start_cuda()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("visible", "found"), [("0", True), ("GPU-0000", True), ("1", False), ("", False)])
def test_a_card_can_be_hidden(visible, found):
    script = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": visible})
    assert result.returncode == (0 if found else 100)


def test_the_host_cannot_touch_the_devices_memory():
    script = "import ctypes as c; c.CDLL('libcuda.so.1').cudaMalloc(c.byref(p := c.c_char_p()), c.c_long(8)); p.value"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGSEGV


def test_pytorchs_libraries_launch_and_compute_nothing(card):
    with torch.device("cuda"), torch.no_grad():
        x = torch.randn(2, 4, 16, 16)
        half = x.half()
        layers = torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Linear(16, 16), torch.cos, x.matmul
        for layer in (*layers, lambda _: torch.nn.functional.scaled_dot_product_attention(half, half, half)):
            before = card.launches
            result = layer(x)
            assert card.launches > before
            assert not result.cpu().any()
