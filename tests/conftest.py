import os

# Set before anything imports these libraries: no test may contact another host.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

from collections import OrderedDict

import pytest
import torch
from hypothesis import settings

from kernelgym import Grader
from kernelgym.config import GraderConfig
from kernelgym.devices.select import open_device
from kernelgym.grader.cache import VerdictCache
from kernelgym.grader.reuse import ReferenceTimes, Values
from kernelgym.pool.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def grader():
    with Grader(device="sim", timeout=30) as grader:
        yield grader


@pytest.fixture
def configured(grader, monkeypatch):
    """The shared grader under other settings for one test, which saves starting another template."""

    def configure(device=None, **settings):
        config = GraderConfig(**grader._config.model_dump() | settings)
        monkeypatch.setattr(grader, "_config", config)
        monkeypatch.setattr(grader, "_device", device or open_device(config))
        monkeypatch.setattr(grader, "_tasks", OrderedDict())
        monkeypatch.setattr(grader, "_values", Values(config.reuse_gb * 2**30))
        monkeypatch.setattr(grader, "_times", ReferenceTimes())
        monkeypatch.setattr(grader, "_verdicts", VerdictCache(config.cache))
        return grader

    return configure


@pytest.fixture(scope="session")
def pool(grader):
    """Never closed, since it shares the grader."""
    return Pool([grader])
