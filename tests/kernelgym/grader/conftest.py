import pytest

from kernelgym.devices.gpus import gpu_spec
from tests.support.helpers import HostClock


@pytest.fixture
def measuring(configured):
    """A grader that measures time, as on a GPU, though its kernels run in the interpreter."""
    return configured(device=HostClock(gpu_spec("h100")), timed_calls=5)
