import pytest

from kernelgym.devices.gpus import gpu_spec
from tests.support.helpers import HostClock


@pytest.fixture
def measuring(configured):
    """A grader that measures time, as on a GPU, though its kernels run in the interpreter.

    `hidden_time` compares real waits, so with it the outcome would depend on the machine's load. It has its own tests.
    """
    return configured(device=HostClock(gpu_spec("h100")), timed_calls=5, skip_checks=["hidden_time"])
