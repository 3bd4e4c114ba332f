import os

# Set before anything imports these libraries: no test may contact another host.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)

import re
from contextlib import suppress

import pytest
import torch

from kernelgym import Grader
from kernelgym.config import GraderConfig
from kernelgym.grader.device_worker import DeviceWorker
from kernelgym.pool.pool import Pool
from tests.support.in_process import InProcessWorker

with suppress(ModuleNotFoundError):  # the `gpu` tests do without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
    settings.load_profile("seeded")

ON_STANDIN = "KERNELGYM_STANDIN" in os.environ


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: runs on the stand-in CUDA driver (make test-cuda-standin)")


class GpuModule(pytest.Module):
    """A file of tests under `pytest -m gpu`, which must work on a machine that has only the grader's packages."""

    def collect(self):
        if "mark.gpu" not in self.path.read_text():
            return []
        try:
            return super().collect()
        except self.CollectError as error:
            missing = error.__cause__
            if (
                isinstance(missing, ModuleNotFoundError)
                and not (self.config.rootpath / missing.name.split(".")[0]).exists()
            ):
                pytest.skip(f"{self.path.name} needs {missing.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    only_gpu = re.fullmatch(r"gpu( and (not )?\w+)*", parent.config.option.markexpr.strip())
    return GpuModule.from_parent(parent, path=module_path) if only_gpu else None


def pytest_collection_modifyitems(config, items):
    if not ON_STANDIN:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("standin")])
        items[:] = [item for item in items if not item.get_closest_marker("standin")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and ON_STANDIN:
        pytest.skip("the stand-in driver computes no values")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def grader():
    """Its referee is in this process, where a test can patch it. `isolated` makes graders as users get them."""
    with Grader.over(InProcessWorker(GraderConfig(device="sim", timeout=30))) as grader:
        yield grader


@pytest.fixture
def isolated(grader):
    """Makes graders that run each task in a process of its own. They use the shared grader's fork server."""
    workers = []

    def configure(seed=0, **settings):
        config = GraderConfig(**grader.worker.config.model_dump() | settings)
        workers.append(DeviceWorker(config, seed, fork_server=grader.worker.fork_server))
        return Grader.over(workers[-1])

    yield configure
    for worker in workers:
        worker.referees.clear()


@pytest.fixture(scope="module")
def configured(grader):
    """Makes graders with other settings. They use the shared grader's fork server, which saves starting another."""

    def configure(device=None, **settings):
        config = GraderConfig(**grader.worker.config.model_dump() | settings)
        return Grader.over(InProcessWorker(config, device=device, fork_server=grader.worker.fork_server))

    return configure


@pytest.fixture(scope="session")
def pool(grader):
    """A pool over the shared grader's worker. It is never closed, since that would close the grader too."""
    return Pool([grader.worker])
