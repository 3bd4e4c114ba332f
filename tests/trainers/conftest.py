"""Fixtures for the trainer's tests.

They import `trainers` only when used, since `pytest -m gpu` must work with the grader's packages alone.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support.helpers import SWISH, task
from tests.support.killing import lines
from tests.support.training import COLD_START, SHORT, use_pool


@pytest.fixture(scope="session")
def run(tmp_path_factory, pool):
    """A finished run: a cold start and two RL steps. Tests that use it carry the `SHARES_RUN` mark."""
    from trainers import cli

    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_pool(monkeypatch, pool)
        cli.train("quickstart", [*COLD_START, *SHORT, f"run.dir={folder}"])
    return SimpleNamespace(folder=folder, cold_start=folder / "checkpoints" / "step-0")


@pytest.fixture
def train(run, tmp_path, pool, monkeypatch):
    """A function that runs RL from the shared cold start, in this process, and returns the lines of metrics."""
    from trainers import cli

    use_pool(monkeypatch, pool)

    def train(*overrides, resume=False, folder=tmp_path / "run"):
        start = f"policy.model={run.cold_start}", "sft.data=null"
        cli.train("quickstart", [*SHORT, *start, f"run.dir={folder}", *overrides], resume)
        return lines(folder / "metrics.jsonl")

    return train


@pytest.fixture
def opened(pool, tmp_path, monkeypatch):
    """Work in a folder with two tasks and a config, `c.yaml`. Gives the seeds that pools were opened with."""
    seeds = []
    use_pool(monkeypatch, pool)
    monkeypatch.setattr(
        "trainers.launch.pools.open_pool", lambda _, grader, seed: seeds.append(seed) or nullcontext(pool)
    )
    monkeypatch.chdir(tmp_path)
    for level, name, source in (1, "1_a", SWISH.source), (2, "7_b", task(inputs="torch.randn(30, 20)").source):
        (folder := tmp_path / "tasks" / f"level{level}").mkdir(parents=True)
        (folder / f"{name}.py").write_text(source)
    (tmp_path / "c.yaml").write_text("tasks: {source: tasks}\nrun: {dir: out}\neval: {compile: false}\n")
    return seeds
